"""The wall clock, and memory as the driver or the operating system sees it."""

from __future__ import annotations

import mmap
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path

from expertly import _core


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def warm_median(sample: Callable[[], float], repeats: int) -> float:
    """The median of `repeats` samples, after one that is thrown away."""
    sample()
    return statistics.median(sample() for _ in range(repeats))


class MemoryMeter:
    """Bytes taken since the meter was made. Inside `with`, a thread watches for their peak."""

    def __init__(self, device: str, interval: float = 0.0005) -> None:
        self._device = device
        self._interval = interval
        self._start = self._level()
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch)
        self.peak = 0

    def taken(self) -> int:
        return self._level() - self._start

    def __enter__(self) -> MemoryMeter:
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._watcher.join()
        self.peak = max(self.peak, self.taken())

    def _level(self) -> int:
        if self._device == "cpu":
            return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        return -_core.free_memory(self._device)

    def _watch(self) -> None:
        while not self._done.wait(self._interval):
            self.peak = max(self.peak, self.taken())
