"""Replacing weights in place."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any

from expertly import _core
from expertly.arrays import NamedArrays, named_views
from expertly.broadcast import TrainerGroup
from expertly.errors import Error
from expertly.policy import PolicyTensors, finishing
from expertly.shared import Description, open_bucket


class Refit:
    """One replacement of the weights. As a context manager, it commits when the block ends."""

    def __init__(self, native: _core.Refit, lock: AbstractContextManager[Any]) -> None:
        self._native = native
        self._lock = lock
        self._ended = False

    def load(self, tensors: NamedArrays) -> None:
        """Checks a bucket, then writes it. Its memory is the caller's again when this returns.

        Each tensor from policy_tensors is a bucket of its own, so the gathered model is never held whole.
        """
        buckets = ([pair] for pair in tensors) if isinstance(tensors, PolicyTensors) else [tensors]
        with finishing(tensors):
            for bucket in buckets:
                views, _alive = named_views(bucket)
                with self._lock:
                    self._native.load(views)

    def load_shared(self, description: Description) -> None:
        """As load, for what SharedBucket.pack described, usually in another process."""
        with self._lock, open_bucket(description) as bucket:
            self._native.load(bucket.tensors)
            try:
                bucket.require_current()
            except BaseException as error:
                self._native.abandon(_reason(error))
                raise

    def load_received(self, group: TrainerGroup) -> None:
        """As load, for the bucket that the group received last."""
        if not isinstance(group, TrainerGroup):
            raise Error(f"group is {group!r:.80}, and must be what LLM.join_trainer returned")
        with self._lock:
            group._load_into(self._native)

    def commit(self) -> None:
        """Checks coverage and rebuilds what derives from the weights. The refit is over even if it fails."""
        self._ended = True
        with self._lock:
            self._native.commit()

    def abandon(self, reason: str = "it was abandoned") -> None:
        """Ends the refit. What it has written is in doubt until another refit has rewritten it."""
        self._ended = True
        with self._lock:
            self._native.abandon(str(reason))

    def __enter__(self) -> Refit:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None:
            self.abandon(_reason(error))
        elif not self._ended:
            self.commit()


def _reason(error: BaseException) -> str:
    return ascii(error)[:300]
