"""The core's structs and tensors, in forms that can travel to another process."""

from __future__ import annotations

import copyreg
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
_REPORTS = (_core.EngineStats, _core.Generated, _core.ModelInfo)  # which Python cannot construct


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
    """A tensor's bytes, from its first element to its last. Ray maps them into each rank with no copy."""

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
        parcel = cls(name, tensor.dtype, shape, strides, np.empty(elements * tensor.itemsize, np.uint8))
        _core.copy(parcel._bytes(), parcel._bytes(tensor.address, tensor.device))
        return parcel

    def view(self, address: int | None = None, device: str = "cpu") -> _core.Tensor:
        """Of its own bytes, or of a copy of them elsewhere."""
        tensor = _core.Tensor.at(address or self.data.ctypes.data, self.dtype, self.shape, device)
        tensor.strides = self.strides
        return tensor

    def copy_to(self, address: int, device: str) -> None:
        _core.copy(self._bytes(address, device), self._bytes())

    def refilled(self, address: int, device: str) -> TensorBytes:
        parcel = replace(self, data=np.empty_like(self.data))
        _core.copy(parcel._bytes(), self._bytes(address, device))
        return parcel

    def _bytes(self, address: int | None = None, device: str = "cpu") -> _core.Tensor:
        return _core.Tensor.at(address or self.data.ctypes.data, "uint8", [self.data.size], device)


class Bucket(list[TensorBytes]):
    """As an argument, it arrives as the core's named tensors."""


@dataclass(frozen=True)
class RemoteRef:
    """As an argument, it arrives as the object that the rank keeps under this key."""

    key: int
