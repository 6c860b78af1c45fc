"""Buckets that a trainer on other devices broadcasts through torch.distributed, as it would to SGLang."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from expertly import _core
from expertly.arguments import whole
from expertly.dtypes import tensor_bytes
from expertly.errors import Error
from expertly.ranks.remote import Remote, RemoteOwner, RemoteRefit
from expertly.ranks.wire import COLLECTIVE, RemoteCall
from expertly.receiver import Announced, Receiver

_LONGEST_TIMEOUT = 2**31 // 1000  # sockets count milliseconds in an int


class TrainerGroup:
    """From LLM.join_trainer. The engine's ranks leave the group when this is collected."""

    def __init__(
        self,
        native: _core.LLM,
        host: str,
        port: int,
        rank_offset: int,
        world_size: int,
        name: str,
        backend: str,
        timeout: float,
    ) -> None:
        ranks = native.team.size if isinstance(native, RemoteOwner) else 1
        if not (isinstance(host, str) and host and host.isprintable() and str(name).isprintable()):
            raise Error(
                f"the trainer's address is {host!r:.80} and its group {name!r:.80}; both must be text"
            )
        if backend not in ("gloo", "nccl"):
            raise Error(f"backend is {backend!r:.80}, and must be 'nccl' or 'gloo'")
        if backend == "nccl" and native.device == "cpu":
            raise Error("backend is 'nccl', and the engine is on the CPU: use 'gloo'")
        if not 0 < whole("port", port) < 1 << 16:
            raise Error(f"port is {port}, and must be 1 to 65535")
        if not 1 <= whole("rank_offset", rank_offset) <= whole("world_size", world_size) - ranks:
            raise Error(
                f"rank_offset is {rank_offset} and world_size {world_size}, but the trainer is rank 0, "
                f"and the engine needs {ranks} more"
            )
        if not (isinstance(timeout, int | float) and 0 < timeout <= _LONGEST_TIMEOUT):
            raise Error(
                f"timeout is {timeout!r:.80}, and must be above 0 and at most {_LONGEST_TIMEOUT} seconds"
            )
        place: dict[str, Any] = {
            "world_size": world_size,
            "host": host,
            "port": port,
            "name": name,
            "backend": backend,
            "timeout": timeout,
        }
        self._receiver: Receiver | Remote
        if isinstance(native, RemoteOwner):
            self._receiver = own = Remote(native)
            own.team.call_each(
                RemoteCall(_receiver, (COLLECTIVE, rank_offset, place), own.held.key), alone=True
            )
        else:
            self._receiver = Receiver(rank_offset, device=native.device, **place)

    def receive(self, names: Sequence[str], dtypes: Sequence[str], shapes: Sequence[Sequence[int]]) -> None:
        """Waits for one broadcast of each tensor, in order. Refit.load_received then takes them."""
        try:
            announced = _checked(names, dtypes, shapes)
        except Error:
            self._discard(dtypes, shapes)
            raise
        self._on_each_rank("receive", announced)

    def _discard(self, dtypes: object, shapes: object, flattened: bool = False) -> None:
        """For a bucket that is refused. The trainer is sending it already, and its call must end."""
        with suppress(Error):
            self._on_each_rank("discard", dtypes, shapes, flattened)

    def _leave(self) -> None:
        self._on_each_rank("leave", "the engine has left it")

    def _check_for(self, native: _core.LLM) -> None:
        self._on_each_rank("check_for", native.held if isinstance(native, RemoteOwner) else native)

    def _on_each_rank(self, method: str, *args: Any) -> None:
        if isinstance(own := self._receiver, Remote):
            own.team.call_each(RemoteCall(method, (own.held, *args)), alone=True)
        else:
            getattr(own, method)(*args)

    def _load_into(self, refit: _core.Refit) -> None:
        if isinstance(own := self._receiver, Remote):
            if not isinstance(refit, RemoteRefit) or refit.team is not own.team:
                raise Error("this group was joined by another engine")
            own.team.call(RemoteCall("load_into", (own.held, refit.held)))
        else:
            own.load_into(refit)


def _receiver(collective: _core.Collective, rank_offset: int, place: dict[str, Any]) -> Receiver:
    """For one of several ranks, on its own device."""
    return Receiver(rank_offset + collective.rank, device=collective.device, **place)


def _checked(names: Sequence[str], dtypes: Sequence[str], shapes: Sequence[Sequence[int]]) -> Announced:
    for label, given in (("names", names), ("dtypes", dtypes), ("shapes", shapes)):
        if not isinstance(given, Collection) or isinstance(given, str):
            raise Error(f"{label} is {reprlib.repr(given)}, and must be a list")
    if not len(names) == len(dtypes) == len(shapes):
        raise Error(f"there are {len(names)} names, {len(dtypes)} dtypes and {len(shapes)} shapes")
    announced = []
    for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
        if not isinstance(name, str) or not name.isprintable():
            raise Error(f"a tensor's name is {reprlib.repr(name)}, and must be printable text")
        dtype = str(dtype).removeprefix("torch.")
        tensor_bytes(name, dtype, shape)
        announced.append((name, dtype, list(shape)))
    return announced
