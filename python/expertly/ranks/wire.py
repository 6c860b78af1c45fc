"""The messages between the driver and its ranks, and the core's structs and tensors in forms that travel."""

from __future__ import annotations

import copyreg
import ctypes
import mmap
import os
import pickle
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expertly import _core
from expertly.arguments import filled
from expertly.errors import Error

_OPTIONS = (
    _core.Activation,
    _core.LlmOptions,
    _core.MoeOptions,
    _core.MoeSpec,
    _core.Routing,
    _core.SamplingParams,
)
_REPORTS = (_core.ModelInfo,)  # which Python cannot construct
_ALIGNMENT = 64


def fields(native: object) -> dict[str, Any]:
    members = vars(type(native)).items()
    return {name: getattr(native, name) for name, member in members if isinstance(member, property)}


def _rebuild(kind: type, values: dict[str, Any]) -> object:
    given = {name: value for name, value in values.items() if value is not None}
    return SimpleNamespace(**values) if kind in _REPORTS else filled(kind(), **given)


for _kind in (*_OPTIONS, *_REPORTS):
    copyreg.pickle(_kind, lambda native: (_rebuild, (type(native), fields(native))))


@dataclass(frozen=True)
class TensorBytes:
    """A tensor's bytes, from its first element to its last."""

    name: str
    dtype: str
    shape: list[int]
    strides: list[int]
    data: NDArray[np.uint8]

    @classmethod
    def of(cls, name: str, tensor: _core.Tensor) -> TensorBytes:
        shape, strides = tensor.shape, tensor.strides
        if any(stride < 0 and size > 1 for size, stride in zip(shape, strides, strict=False)):
            raise Error(f"tensor {name} has a negative stride")
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=False))
        elements = 1 + reach if strides and all(shape) else int(np.prod(shape))
        copy = cls(name, tensor.dtype, shape, strides, np.empty(elements * tensor.itemsize, np.uint8))
        _core.copy(copy._bytes(), copy._bytes(tensor.address, tensor.device))
        return copy

    def view(self, address: int | None = None, device: str = "cpu") -> _core.Tensor:
        """Of its own bytes, or of a copy of them elsewhere."""
        tensor = _core.Tensor.at(address or self.data.ctypes.data, self.dtype, self.shape, device)
        tensor.strides = self.strides
        return tensor

    def copy_to(self, address: int, device: str) -> None:
        _core.copy(self._bytes(address, device), self._bytes())

    def refilled(self, address: int, device: str) -> TensorBytes:
        copy = replace(self, data=np.empty_like(self.data))
        _core.copy(copy._bytes(), self._bytes(address, device))
        return copy

    def _bytes(self, address: int | None = None, device: str = "cpu") -> _core.Tensor:
        return _core.Tensor.at(address or self.data.ctypes.data, "uint8", [self.data.size], device)


class Bucket(list[TensorBytes]):
    """As an argument, it arrives as the core's named tensors."""


@dataclass(frozen=True)
class RemoteRef:
    """As an argument, it arrives as the object that the rank keeps under this key."""

    key: int


COLLECTIVE, PROGRESS = RemoteRef(-1), RemoteRef(-2)  # which every rank has; the second is a function


@dataclass(frozen=True)
class RemoteCall:
    """function(*args), or with a name, that method of args[0]. A result with a `key` stays with the rank."""

    function: Callable[..., Any] | str
    args: Sequence[Any]
    key: int | None = None


@dataclass(frozen=True)
class Command:
    """Numbered in the order of sending. Every rank carries out each between the same two steps."""

    calls: list[RemoteCall]
    replying: bool = False  # if not, an error stops the ranks
    results: int = 0  # the ranks below this reply with the last call's result, and the others with None


@dataclass(frozen=True)
class Reply:
    number: int
    value: Any  # an Error if a call raised one
    state: dict[str, Any]  # of the model afterwards, from the first rank


@dataclass(frozen=True)
class Advance:
    """The progress of a command, in bytes."""

    number: int
    done: int
    total: int


@dataclass(frozen=True)
class Failure:
    """A rank has left its loop."""

    reason: str


Message = _core.Report | Reply | Advance | Failure  # from a rank


def encode(message: Message) -> bytes:
    """A report comes with every step, so the driver's `Line` reads it with no Python."""
    return message.pack() if isinstance(message, _core.Report) else pickle.dumps(message, 5)


def _unpack(data: bytes) -> _core.Report:
    return _core.Report.unpack(data)


copyreg.pickle(_core.Report, lambda report: (_unpack, (report.pack(),)))  # as part of a reply


class Pickled:
    """A value for the ranks. With `shared`, its arrays lie in memory that the processes of this machine can
    map for as long as this lives, and `data` only points there.
    """

    def __init__(self, value: object, shared: bool = False) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self.data = pickle.dumps(value, 5, buffer_callback=buffers.append if shared else None)
        if not buffers:
            return
        descriptor, spans = _memory_file(), []
        weakref.finalize(self, os.close, descriptor)
        with open(descriptor, "wb", closefd=False) as file:
            for buffer in buffers:
                spans.append((file.tell(), file.write(buffer.raw())))
                file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
        self.data = pickle.dumps(_Shared(self.data, f"/proc/{os.getpid()}/fd/{descriptor}", spans))


@dataclass(frozen=True)
class _Shared:
    data: bytes
    path: str
    spans: list[tuple[int, int]]


def _memory_file() -> int:
    """Unlike /dev/shm, which containers keep small, it has no limit. Some Pythons lack os.memfd_create."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"expertly", close_on_exec)
    if descriptor < 0:
        raise Error(f"cannot make memory to share with the ranks: {os.strerror(ctypes.get_errno())}")
    return descriptor


def unwrap(data: bytes) -> Any:
    if not isinstance(value := pickle.loads(data), _Shared):
        return value
    with open(value.path, "rb") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return pickle.loads(value.data, buffers=[memory[start : start + size] for start, size in value.spans])
