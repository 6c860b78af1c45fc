"""One rank's place in a trainer's torch.distributed group, whose rank 0 sends."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from expertly import _core, arrays
from expertly.dtypes import tensor_bytes
from expertly.errors import Error

Announced = list[tuple[str, str, list[int]]]  # each tensor's name, dtype and shape
Group = Any  # one of torch.distributed's

_DISCARD_PATIENCE = timedelta(seconds=5)  # a call that is wrong may well have no broadcast behind it


class Receiver:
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
        self._stream: Any = None  # on which it arrives, on a GPU
        self._left = ""  # why
        distributed, patience = self._torch.distributed, timedelta(seconds=timeout)
        self._patience = patience
        try:
            store = distributed.PrefixStore(
                name, distributed.TCPStore(host, port, world_size, False, patience)
            )
            if backend == "nccl":
                self._group = _nccl_group(store, name, rank, world_size, device, patience)
            else:
                # PyTorch's helper gives the keys these prefixes, but also lets a process have only one
                # group of each name, and a trainer on the CPU may share ours.
                store = distributed.PrefixStore("cpu/", distributed.PrefixStore(f"{name}/", store))
                self._group = distributed.ProcessGroupGloo(store, rank, world_size, patience)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise Error(f"cannot join the trainer's group at {host}:{port}: {_first_line(error)}") from None
        self._unregister = weakref.finalize(self, _destroy, self._group if backend == "nccl" else None)
        self._unregister.atexit = False

    def receive(self, announced: Announced) -> None:
        self._bucket = None
        size = sum(tensor_bytes(*tensor) for tensor in announced)
        if size > (free := _core.free_memory(self._device)):
            self.discard([dtype for _, dtype, _ in announced], [shape for _, _, shape in announced])
            raise Error(f"the bucket takes {size} bytes, and {free} are free on {self._device}")
        torch = self._torch
        with self._in_step():
            bucket = [
                (name, torch.empty(shape, dtype=getattr(torch, dtype), device=self._device))
                for name, dtype, shape in announced
            ]
            for _, tensor in bucket:
                self._group.broadcast(tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor, 0).wait()
        self._bucket = bucket
        self._stream = None if self._device == "cpu" else torch.cuda.current_stream(self._device)

    def discard(self, dtypes: Any, shapes: Any, flattened: bool = False) -> None:
        """Receives a bucket and drops it, a tensor at a time. If even that cannot be done, it leaves."""
        self._bucket, torch = None, self._torch
        try:
            sizes = [
                getattr(torch, str(dtype).removeprefix("torch.")).itemsize * math.prod(torch.Size(shape))
                for dtype, shape in zip(dtypes, shapes, strict=True)
            ]
        except (AttributeError, RuntimeError, TypeError, ValueError):
            return self.leave("the size of a refused bucket was unknown")
        sizes = [sum(sizes)] if flattened else sizes
        if not all(0 <= size <= _core.free_memory(self._device) for size in sizes):
            return self.leave("a refused bucket could not be held")
        options = torch.distributed.BroadcastOptions()
        options.timeout = min(self._patience, _DISCARD_PATIENCE)
        with suppress(Error), self._in_step():
            for size in sizes:
                waste = torch.empty(size, dtype=torch.uint8, device=self._device)
                self._group.broadcast([waste], options).wait()

    def check_for(self, llm: _core.LLM) -> None:
        llm.check_bucket(self._views())

    def load_into(self, refit: _core.Refit) -> None:
        try:
            refit.load(self._views())
        finally:
            self._bucket = None

    def leave(self, reason: str) -> None:
        """Closes the connections, which ends whatever call the trainer is in."""
        self._left, self._group, self._bucket = self._left or reason, None, None
        self._unregister()

    def _views(self) -> list[_core.NamedTensor]:
        if self._bucket is None:
            raise Error("the group holds no bucket: call receive() before each load_received()")
        if self._stream:  # this is the engine's thread, which has another current stream
            self._stream.synchronize()
        return arrays.named_views(self._bucket)[0]

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """After one lost broadcast, each later one would be taken for another."""
        if self._left:
            raise Error(
                f"the trainer's broadcast did not arrive: this group is out of step with the trainer, "
                f"because {self._left}; join a new one"
            )
        try:
            yield
        except RuntimeError as error:
            self.leave(failure := f"the trainer's broadcast did not arrive: {_first_line(error)}")
            raise Error(failure) from None


def _nccl_group(store: Any, name: str, rank: int, world_size: int, device: str, timeout: timedelta) -> Group:
    """By the helper that SGLang and the trainers use: no public call makes a second world."""
    import torch

    c10d: Any = torch.distributed.distributed_c10d
    os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")  # or a timeout would end the process
    # From 2.15 on, a group connects as it is made, on a GPU that it guesses from the rank unless it is told.
    # Before, naming the GPU made it connect at once, while the trainer's side waits for its first broadcast.
    device_id = torch.device(device) if torch.__version__ >= "2.15" else None
    with _unbound(c10d._world.default_pg):
        group, _ = c10d._new_process_group_helper(
            world_size, rank, [], c10d.Backend("nccl"), store, name, timeout=timeout, device_id=device_id
        )
    c10d._world.pg_group_ranks[group] = {each: each for each in range(world_size)}
    return group


@contextmanager
def _unbound(world: Group | None) -> Iterator[None]:
    """PyTorch splits a new group off a world that is bound to a GPU, and a split cannot reach the trainer."""
    if world is None or (device := world.bound_device_id) is None:
        yield
        return
    world.bound_device_id = None
    try:
        yield
    finally:
        world.bound_device_id = device


def _destroy(group: Group | None) -> None:
    """Frees the name. An abort waits for no peer, as an orderly shutdown would."""
    if group is not None:
        import torch

        with suppress(RuntimeError, ValueError):  # the process has destroyed all of its groups already
            torch.distributed.distributed_c10d._abort_process_group(group)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
