"""Keeps slow work off the event loop, and large work out of the way of small."""

import asyncio
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

LARGE = 1 << 16  # bytes, characters or tokens: some tens of milliseconds of work

# One thread, since more would only share the GIL and multiply the peak memory. It ends with its loop.
_large_lanes: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, ThreadPoolExecutor]
_large_lanes = weakref.WeakKeyDictionary()


async def offload(
    size: int, function: Callable[Arguments, Value], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Value:
    """Calls the function on another thread. Large calls take turns on a thread of their own."""
    loop = asyncio.get_running_loop()
    if size > LARGE and loop not in _large_lanes:
        _large_lanes[loop] = ThreadPoolExecutor(1, "expertly-large")
    lane = _large_lanes[loop] if size > LARGE else None
    return await loop.run_in_executor(lane, partial(function, *args, **kwargs))
