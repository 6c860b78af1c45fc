"""Buckets that a trainer on other devices broadcasts through torch.distributed, as it would to SGLang."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

from expertly import _core, arrays
from expertly.arguments import whole
from expertly.dtypes import tensor_bytes
from expertly.errors import Error
from expertly.ranks.remote import Remote, RemoteOwner, RemoteRefit
from expertly.ranks.worker import Order

Announced = list[tuple[str, str, list[int]]]  # each tensor's name, dtype and shape

_LONGEST_TIMEOUT = 2**31 // 1000  # sockets count milliseconds in an int


class Receiver:
    """One rank's place in the trainer's group, whose rank 0 sends."""

    def __init__(
        self,
        rank: int,
        world_size: int,
        host: str,
        port: int,
        name: str,
        backend: str,
        device: str,
        timeout: float,
    ) -> None:
        try:
            import torch.distributed
        except ImportError:
            raise Error("a trainer's group needs PyTorch: pip install torch") from None
        self._torch: Any = torch
        self._device = device if backend == "nccl" else "cpu"
        self._bucket: list[tuple[str, arrays.Array]] | None = None
        distributed, patience = self._torch.distributed, timedelta(seconds=timeout)
        try:
            store = distributed.TCPStore(host, port, world_size, False, patience)
            # The keys of a group that trainers make with torch.distributed's own helper.
            for prefix in (name, f"{name}/", f"{self._device.partition(':')[0]}/"):
                store = distributed.PrefixStore(prefix, store)
            if backend == "gloo":
                self._group = distributed.ProcessGroupGloo(store, rank, world_size, patience)
            else:
                os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")  # or a timeout would end the process
                self._group = distributed.ProcessGroupNCCL(store, rank, world_size, patience)
        except (AttributeError, RuntimeError, ValueError) as error:
            raise Error(f"cannot join the trainer's group at {host}:{port}: {_first_line(error)}") from None

    def receive(self, announced: Announced) -> None:
        self._bucket = None
        size = sum(tensor_bytes(*tensor) for tensor in announced)
        if size > (free := _core.free_memory(self._device)):
            raise Error(f"the bucket takes {size} bytes, and {free} are free on {self._device}")
        torch = self._torch
        try:
            bucket = [
                (name, torch.empty(shape, dtype=getattr(torch, dtype), device=self._device))
                for name, dtype, shape in announced
            ]
            for _, tensor in bucket:
                self._group.broadcast(tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor, 0).wait()
        except RuntimeError as error:
            raise Error(f"the trainer's broadcast did not arrive: {_first_line(error)}") from None
        self._bucket = bucket

    def load_into(self, refit: _core.Refit) -> None:
        if self._bucket is None:
            raise Error("the group holds no bucket: call receive() before each load_received()")
        views, _alive = arrays.named_views(self._bucket)
        self._bucket = None
        refit.load(views)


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
        place = (world_size, host, port, name, backend, native.device, timeout)
        self._failure: str | None = None
        self._receiver: Receiver | Remote
        if isinstance(native, RemoteOwner):
            self._receiver = own = Remote(native.team)
            own.team.run_each(
                lambda rank: Order(Receiver, (rank_offset + rank, *place), own.held.key), alone=True
            )
        else:
            self._receiver = Receiver(rank_offset, *place)

    def receive(self, names: Sequence[str], dtypes: Sequence[str], shapes: Sequence[Sequence[int]]) -> None:
        """Waits for one broadcast of each tensor, in order. Refit.load_received then takes them."""
        announced = _checked(names, dtypes, shapes)
        if self._failure:
            raise Error(
                f"this group is out of step with the trainer, because {self._failure}; join a new one"
            )
        try:
            if isinstance(own := self._receiver, Remote):
                own.team.run_each(lambda _: Order("receive", (own.held, announced)), alone=True)
            else:
                own.receive(announced)
        except Error as error:
            self._failure = str(error)
            raise

    def _load_into(self, refit: _core.Refit) -> None:
        if isinstance(own := self._receiver, Remote):
            if not isinstance(refit, RemoteRefit) or refit.team is not own.team:
                raise Error("this group was joined by another engine")
            own.team.run_each(lambda _: Order("load_into", (own.held, refit.held)))
        else:
            own.load_into(refit)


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


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
