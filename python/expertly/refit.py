"""Replacing weights in place."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any

from expertly import _core
from expertly.arrays import NamedArrays, named_views


class Refit:
    """One replacement of the weights. As a context manager, it commits when the block ends."""

    def __init__(self, native: _core.Refit, lock: AbstractContextManager[Any]) -> None:
        self._native = native
        self._lock = lock
        self._ended = False

    def load(self, tensors: NamedArrays) -> None:
        """Checks a bucket, then writes it. Its memory is the caller's again when this returns."""
        views, _alive = named_views(tensors)
        with self._lock:
            self._native.load(views)

    def commit(self) -> None:
        self._ended = True
        with self._lock:
            self._native.commit()

    def abandon(self, reason: str = "it was abandoned") -> None:
        self._ended = True
        with self._lock:
            self._native.abandon(reason)

    def __enter__(self) -> Refit:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None:
            self.abandon(ascii(error)[:300])
        elif not self._ended:
            self.commit()
