"""Keeps slow work off the event loop, and large work out of the way of small."""

import asyncio
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

# Sizes are in bytes, characters or tokens. A coding agent's usual request is medium.
SMALL = 1 << 16
MEDIUM = 1 << 20
_THREADS = {"small": 4, "medium": 2, "large": 1}  # more would only share the GIL and raise the peak memory

# The threads start when they are first needed, and end with their loop.
_lanes: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, ThreadPoolExecutor]]
_lanes = weakref.WeakKeyDictionary()


async def offload(
    size: int, function: Callable[Arguments, Value], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Value:
    """Calls the function on another thread, where it waits only behind work of about its own size."""
    loop = asyncio.get_running_loop()
    if loop not in _lanes:
        _lanes[loop] = {
            name: ThreadPoolExecutor(count, f"expertly-{name}") for name, count in _THREADS.items()
        }
    lane = _lanes[loop]["small" if size < SMALL else "medium" if size < MEDIUM else "large"]
    return await loop.run_in_executor(lane, partial(copy_context().run, function, *args, **kwargs))
