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
# More would only raise the peak memory, and take the GIL from the event loop: with four in each small lane, a
# burst of 256 chats had its first tokens 0.2 s later.
_THREADS = {"small": 2, "admission": 2, "medium": 2, "large": 1}

# The threads start when they are first needed, and end with their loop.
_lanes: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, ThreadPoolExecutor]]
_lanes = weakref.WeakKeyDictionary()


async def offload(
    size: int, function: Callable[Arguments, Value], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Value:
    """Calls the function on another thread, where it waits only behind work of about its own size."""
    return await _run("small", size, partial(function, *args, **kwargs))


async def offload_admission(size: int, work: Callable[[], Value]) -> Value:
    """For a request's last stage before the engine.

    Behind the first stages of a burst of requests, it would leave the engine idle until all had been read.
    """
    return await _run("admission", size, work)


async def _run(lane_if_small: str, size: int, work: Callable[[], Value]) -> Value:
    loop = asyncio.get_running_loop()
    if loop not in _lanes:
        _lanes[loop] = {
            name: ThreadPoolExecutor(count, f"expertly-{name}") for name, count in _THREADS.items()
        }
    lane = _lanes[loop][lane_if_small if size < SMALL else "medium" if size < MEDIUM else "large"]
    return await loop.run_in_executor(lane, copy_context().run, work)
