"""What runs in a rank's process."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from expertly import _core
from expertly.errors import DeviceError, Error
from expertly.ranks.cluster import RayStore, own_gpu
from expertly.ranks.connect import connect_ranks
from expertly.ranks.wire import Bucket, RemoteRef, TensorBytes


@dataclass(frozen=True)
class RemoteCall:
    """function(*args), or with a name, that method of args[0]. A result with a `key` stays with the rank."""

    function: Callable[..., Any] | str
    args: Sequence[Any]
    key: int | None = None


@dataclass(frozen=True)
class RankInfo:
    """Where a rank runs, and the bytes of its share of the weights."""

    host: str
    pid: int
    weight_bytes: int


class Worker:
    def __init__(self) -> None:
        self._held: dict[int, Any] = {}

    def run(self, dropped: list[int], calls: list[RemoteCall], wanted: bool) -> list[Any] | Error:
        """Stops at the first error, and returns it. The results are left out unless they are wanted."""
        for key in dropped:
            self._held.pop(key, None)
        try:
            results = [self._carry_out(call) for call in calls]
        except Error as error:
            return (DeviceError if isinstance(error, DeviceError) else Error)(str(error))
        return results if wanted else []

    def _carry_out(self, call: RemoteCall) -> Any:
        args = [self._unpacked(arg) for arg in call.args]
        function = getattr(args.pop(0), call.function) if isinstance(call.function, str) else call.function
        if call.key is None:
            return function(*args)
        self._held[call.key] = function(*args)
        return None

    def _unpacked(self, arg: Any) -> Any:
        if isinstance(arg, Bucket):
            return [_core.NamedTensor(parcel.name, parcel.view()) for parcel in arg]
        return self._held[arg.key] if isinstance(arg, RemoteRef) else arg


def join(group: str, rank: int, size: int, device: str) -> _core.Collective:
    import ray

    device = own_gpu() if device == "cuda" else device
    return connect_ranks(rank, size, RayStore(group), device, ray.util.get_node_ip_address())


def free_memory(collective: _core.Collective) -> int:
    return _core.free_memory(collective.device)


def build(maker: str, collective: _core.Collective, *args: Any) -> Any:
    """One of the core's models or layers. The last argument is its options."""
    args[-1].collective, args[-1].device = collective, collective.device
    return getattr(_core, maker)(*args)


def describe(native: _core.LLM | _core.Moe) -> RankInfo:
    size = native.weight_bytes if isinstance(native, _core.Moe) else native.info.weight_bytes
    return RankInfo(socket.gethostname(), os.getpid(), size)


def run_layer(
    moe: _core.Moe, method: str, inputs: list[TensorBytes], outputs: list[TensorBytes]
) -> list[TensorBytes]:
    parcels, device = inputs + outputs, moe.device
    scratch = _core.Memory(device, moe.scratch_bytes(inputs[0].shape[0]))
    blocks = [_core.Memory(device, parcel.data.size) for parcel in parcels]
    for parcel, block in zip(inputs, blocks, strict=False):
        parcel.copy_to(block.address, device)
    views = [parcel.view(block.address, device) for parcel, block in zip(parcels, blocks, strict=True)]
    getattr(moe, method)(*views, _core.Workspace(scratch.address, scratch.size, 0))
    results = [
        each.refilled(block.address, device)
        for each, block in zip(outputs, blocks[len(inputs) :], strict=True)
    ]
    if moe.failure:
        raise DeviceError(moe.failure)
    return results
