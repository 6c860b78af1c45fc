"""Replacing weights in place."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType

from expertly import _core
from expertly.arrays import NamedArrays, named_views
from expertly.broadcast import TrainerGroup
from expertly.errors import Error
from expertly.policy import PolicyTensors, finishing
from expertly.shared import Description, open_bucket


class Refit:
    """One replacement of the weights. As a context manager, it commits when the block ends."""

    def __init__(self, native: _core.Refit, call: Callable[..., object]) -> None:
        """`call(function, *args)` runs a function while nothing else uses the weights."""
        self._native = native
        self._call = call
        self._ended = False

    def load(self, tensors: NamedArrays) -> None:
        """Checks a bucket, then writes it. Its memory is the caller's again when this returns.

        Each tensor from policy_tensors is a bucket of its own, so the gathered model is never held whole.
        """
        buckets = ([pair] for pair in tensors) if isinstance(tensors, PolicyTensors) else [tensors]
        with finishing(tensors):
            for bucket in buckets:
                self._call(self._load, *named_views(bucket))

    def load_shared(self, description: Description) -> None:
        """As load, for what SharedBucket.pack described, usually in another process."""
        self._call(self._load_shared, description)

    def load_received(self, group: TrainerGroup) -> None:
        """As load, for the bucket that the group received last."""
        if not isinstance(group, TrainerGroup):
            raise Error(f"group is {group!r:.80}, and must be what LLM.join_trainer returned")
        self._call(group._load_into, self._native)

    def commit(self) -> None:
        """Checks coverage and rebuilds what derives from the weights. The refit is over even if it fails."""
        self._ended = True
        self._call(self._native.commit)

    def abandon(self, reason: str = "it was abandoned") -> None:
        """Ends the refit. What it has written is in doubt until another refit has rewritten it."""
        self._ended = True
        self._call(self._native.abandon, str(reason))

    def __enter__(self) -> Refit:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None:
            self.abandon(_reason(error))
        elif not self._ended:
            self.commit()

    def _load(self, views: list[_core.NamedTensor], _alive: object) -> None:
        self._native.load(views)

    def _load_shared(self, description: Description) -> None:
        with open_bucket(description) as bucket:
            self._native.load(bucket.tensors)
            try:
                bucket.require_current()
            except BaseException as error:
                self._native.abandon(_reason(error))
                raise


def _reason(error: BaseException) -> str:
    return ascii(error)[:300]
