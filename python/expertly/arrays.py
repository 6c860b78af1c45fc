"""NumPy arrays and PyTorch tensors as the core sees them. PyTorch is never imported here."""

from __future__ import annotations

import reprlib
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from expertly import _core
from expertly.errors import Error

Array = Any  # a NumPy array or a PyTorch tensor
NamedArrays = Mapping[str, Array] | Iterable[tuple[str, Array]]

_ALIGNMENT = 256
_scratch = threading.local()


def is_torch(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def dtype_name(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.")


def require_array(name: str, array: object) -> None:
    if not is_torch(array) and not isinstance(array, np.ndarray):
        raise Error(f"{name} is a {type(array).__name__}, and must be a NumPy array or a PyTorch tensor")
    if (layout := str(getattr(array, "layout", "torch.strided"))) != "torch.strided":
        raise Error(f"{name} has layout {layout}, and must be dense")
    if is_torch(array) and not _has_plain_memory(array):
        raise Error(
            f"{_unreadable(name, array)}, with no plain memory behind its elements "
            "(for a sharded model, use expertly.policy_tensors)"
        )
    if hasattr(array, "is_neg") and array.is_neg():  # DLPack would drop the sign
        raise Error(f"{name} is a lazily negated view: pass its resolve_neg()")


def _has_plain_memory(tensor: Array) -> bool:
    """DLPack gives out a null or dangling pointer for a wrapper, such as a DTensor, or for freed storage."""
    try:
        storage, count = tensor.untyped_storage(), tensor.numel()
        if storage.device.type == "meta" or tensor.is_nested or tensor.is_quantized:
            return False
        if tensor.is_contiguous():
            reach = count
        else:
            reach = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
        end = (tensor.storage_offset() + reach) * tensor.element_size()
        return bool(count == 0 or (storage.data_ptr() != 0 and end <= storage.nbytes()))
    except (RuntimeError, TypeError, ValueError):
        return False


def _unreadable(name: str, array: Array) -> str:
    place = getattr(array, "device", "cpu")
    return f"{name} cannot be read: it is a {type(array).__name__} of {array.dtype} on {place}"


def view(name: str, array: Array) -> _core.Tensor:
    """A view with no copy, which is valid while `array` lives."""
    require_array(name, array)
    try:
        if isinstance(array, np.ndarray):
            return _core.Tensor.view(array.view(f"u{array.itemsize}"), dtype_name(array))
        torch = sys.modules["torch"]
        plain = array.detach().view(torch.uint8) if array.element_size() == 1 else array.detach()
        return _core.Tensor.view(torch.utils.dlpack.to_dlpack(plain), dtype_name(array))
    except (TypeError, ValueError, RuntimeError, BufferError):
        raise Error(_unreadable(name, array)) from None


def named_pairs(tensors: NamedArrays) -> Iterator[tuple[str, Array]]:
    items = tensors.items() if isinstance(tensors, Mapping) else tensors
    for pair in items if isinstance(items, Iterable) else [items]:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise Error(f"tensors must be a dict, or pairs of a name and a tensor, not {reprlib.repr(pair)}")
        yield str(pair[0]), pair[1]


def named_views(tensors: NamedArrays) -> tuple[list[_core.NamedTensor], list[tuple[str, Array]]]:
    """Views of a bucket, and the arrays that must outlive them."""
    pairs = list(tensors.items() if isinstance(tensors, Mapping) else named_pairs(tensors))
    views, gpus = _core.named_views(pairs, lambda name, array: view(f"tensor {name}", array))
    for gpu in gpus:
        sys.modules["torch"].cuda.current_stream(gpu).synchronize()
    return views, pairs


def empty(like: Array, shape: tuple[int, ...], dtype: str | None = None) -> Array:
    if isinstance(like, np.ndarray):
        return np.empty(shape, dtype or like.dtype)
    return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype) if dtype else None)


def packed(array: Array, dtype: str) -> Array:
    require_array("a tensor", array)  # PyTorch's own copy would crash on freed storage
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array, dtype)
    return array.detach().to(getattr(sys.modules["torch"], dtype)).contiguous()


def routing_arrays(ids: Array, weights: Array, experts: int) -> tuple[Array, Array]:
    """Contiguous int32 ids and float32 weights."""
    require_array("ids", ids)
    require_array("weights", weights)
    if "int" not in dtype_name(ids):
        raise Error(f"ids has dtype {dtype_name(ids)}, and must hold integers")
    if "float" not in dtype_name(weights):
        raise Error(f"weights has dtype {dtype_name(weights)}, and must hold floats")
    if dtype_name(ids) != "int32":
        ids = packed(ids, "int64").clip(-1, experts)  # narrowing must not wrap an id into range
    return packed(ids, "int32"), packed(weights, "float32")


def workspace(like: Array, device: str, size: int) -> tuple[_core.Workspace, object]:
    """Scratch and a stream for one call, and what must outlive the call.

    CUDA tensors take theirs from PyTorch's allocator, which keeps it apart for each stream and in place
    for each captured graph. Other calls end before they return, and share one block for each thread.
    """
    if is_torch(like) and like.is_cuda:
        torch = sys.modules["torch"]
        block = like.new_empty(size + _ALIGNMENT, dtype=torch.uint8)
        start = block.data_ptr() + -block.data_ptr() % _ALIGNMENT
        return _core.Workspace(start, size, torch.cuda.current_stream(like.device).cuda_stream), block
    blocks: dict[str, _core.Memory] = vars(_scratch)
    if device not in blocks or blocks[device].size < size:
        blocks.pop(device, None)
        blocks[device] = _core.Memory(device, size)
    return _core.Workspace(blocks[device].address, size, 0), blocks[device]
