"""Buckets that a trainer hands to an engine in another process: CUDA IPC on a GPU, shared memory on a CPU.

A description is plain JSON:

    {"memory": {"kind": "host", "name": ...} or {"kind": "cuda", "gpu": ..., "handle": ...},
     "serial": 7,
     "tensors": [{"name": ..., "dtype": "bfloat16", "shape": [64, 2048], "offset": 256}, ...]}

The memory starts with the serial, as an int64. The sender raises it before it writes, so the engine can
tell that a description is stale.
"""

from __future__ import annotations

import math
import mmap
import os
import re
import reprlib
import secrets
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np

from expertly import _core, arrays
from expertly.arrays import Array, NamedArrays
from expertly.errors import Error
from expertly.options import whole

Description = dict[str, Any]

_ALIGNMENT = 256  # of each tensor; the serial has the first such block to itself
_HOST_FOLDER = "/dev/shm"
_ELEMENT_BYTES = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e8m0fnu": 1,
    "uint8": 1,
    "int8": 1,
    "int32": 4,
    "int64": 8,
}


@dataclass(frozen=True)
class _Region:
    address: int
    size: int
    device: str

    def tensor(self, offset: int, dtype: str, shape: list[int]) -> _core.Tensor:
        return _core.Tensor.at(self.address + offset, dtype, shape, self.device)

    def read_serial(self) -> int:
        serial = np.zeros(1, np.int64)
        _core.copy(arrays.view("serial", serial), self.tensor(0, "int64", [1]))
        return int(serial[0])

    def write_serial(self, value: int) -> None:
        serial = np.array([value], np.int64)
        _core.copy(self.tensor(0, "int64", [1]), arrays.view("serial", serial))


# CUDA does not let a process open a handle of its own.
_own_gpu_regions: dict[str, _Region] = {}


class SharedBucket:
    """`size` bytes that the trainer owns, and fills again once the engine has loaded the last description."""

    def __init__(self, size: int, device: str = "auto") -> None:
        self.size = whole("size", size, bits=48)
        if self.size < 1:
            raise Error(f"size is {size}, and must be at least 1")
        self.device: str = _core.resolve_device(str(device))
        self._serial = 0
        with ExitStack() as cleanup:
            create = _create_on_host if self.device == "cpu" else _create_on_gpu
            self._region, self._memory = create(_ALIGNMENT + self.size, self.device, cleanup)
            self._close = weakref.finalize(self, _close_in_owner, cleanup.pop_all(), os.getpid())

    def pack(self, tensors: NamedArrays) -> Description:
        """Copies tensors in, from any device, and describes them for Refit.load_shared."""
        pairs = list(_pairs(tensors))
        spans = [_span(name, array) for name, array in pairs]
        if sum(spans) > _round_up(self.size):
            raise Error(f"the tensors take {sum(spans)} bytes, and the bucket holds {self.size}")
        if not self._close.alive:
            raise Error("this bucket is closed")
        self._serial += 1
        self._region.write_serial(self._serial)
        entries, offset = [], _ALIGNMENT
        for (name, array), span in zip(pairs, spans, strict=True):
            dtype, shape = arrays.dtype_name(array), list(array.shape)
            source = arrays.packed(array, dtype).reshape(-1)
            _views, _alive = arrays.named_views({name: source})  # waits for the stream that writes it
            _core.copy(self._region.tensor(offset, dtype, [len(source)]), arrays.view(name, source))
            entries.append({"name": name, "dtype": dtype, "shape": shape, "offset": offset})
            offset += span
        return {"memory": dict(self._memory), "serial": self._serial, "tensors": entries}

    def pack_in_turns(self, tensors: NamedArrays) -> Iterator[Description]:
        """As many packs as the tensors need. Each must be loaded before the next is asked for."""
        batch: list[tuple[str, Array]] = []
        used = 0
        for name, array in _pairs(tensors):
            span = _span(name, array)
            if span > _round_up(self.size):
                raise Error(f"tensor {name} takes {span} bytes, and the bucket holds {self.size}")
            if used + span > _round_up(self.size):
                yield self.pack(batch)
                batch, used = [], 0
            batch.append((name, array))
            used += span
        if batch:
            yield self.pack(batch)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> SharedBucket:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class OpenBucket:
    """The engine's side of a description."""

    tensors: list[_core.NamedTensor]
    _region: _Region
    _serial: int

    def require_current(self) -> None:
        if (found := self._region.read_serial()) != self._serial:
            raise Error(
                f"the bucket was packed again before it had been loaded: the description has serial "
                f"{self._serial}, and the memory {found}"
            )


@contextmanager
def open_bucket(description: Description) -> Iterator[OpenBucket]:
    """Checks a description against the memory that it names, which stays open until the block ends."""
    memory = _field(description, "memory", dict)
    serial = _field(description, "serial", int)
    entries = _field(description, "tensors", list)
    kind = _text(memory, "kind", "host|cuda", "'host' or 'cuda'")
    with ExitStack() as cleanup:
        region = (_open_on_host if kind == "host" else _open_on_gpu)(memory, cleanup)
        bucket = OpenBucket([_described_tensor(entry, region) for entry in entries], region, serial)
        bucket.require_current()
        yield bucket


def _pairs(tensors: NamedArrays) -> Iterator[tuple[str, Array]]:
    items = tensors.items() if isinstance(tensors, Mapping) else tensors
    for pair in items if hasattr(items, "__iter__") else [items]:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise Error(f"tensors must be a dict, or pairs of a name and a tensor, not {reprlib.repr(pair)}")
        yield str(pair[0]), pair[1]


def _round_up(size: int) -> int:
    return size + -size % _ALIGNMENT


def _span(name: str, array: Array) -> int:
    arrays.require_array(f"tensor {name}", array)
    return _round_up(math.prod(array.shape) * element_bytes(name, arrays.dtype_name(array)))


def element_bytes(name: str, dtype: str) -> int:
    if dtype not in _ELEMENT_BYTES:
        raise Error(f"tensor {name} is {dtype}, and must be one of {', '.join(_ELEMENT_BYTES)}")
    return _ELEMENT_BYTES[dtype]


def _close_in_owner(cleanup: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked worker
        cleanup.close()


def _address(buffer: Any) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)


def _create_on_host(size: int, device: str, cleanup: ExitStack) -> tuple[_Region, Description]:
    name, size = f"expertly-{secrets.token_hex(16)}", _round_up(size)
    try:
        # Python's resource tracker removes it if this process is killed.
        memory = SharedMemory(name, create=True, size=size)
        cleanup.callback(_remove, memory)
        # Or a full file system would show later, as a bus error.
        with open(f"{_HOST_FOLDER}/{name}", "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        raise Error(
            f"cannot take {size} bytes of shared memory in {_HOST_FOLDER}: {error.strerror}"
        ) from None
    return _Region(_address(memory.buf), size, device), {"kind": "host", "name": name}


def _remove(memory: SharedMemory) -> None:
    memory.close()
    with suppress(FileNotFoundError):
        memory.unlink()


def _create_on_gpu(size: int, device: str, cleanup: ExitStack) -> tuple[_Region, Description]:
    memory = _core.IpcMemory.create(device, size)
    cleanup.callback(memory.close)
    region = _own_gpu_regions[memory.handle] = _Region(memory.address, memory.size, device)
    cleanup.callback(_own_gpu_regions.pop, memory.handle)
    return region, {"kind": "cuda", "gpu": memory.gpu, "handle": memory.handle}


def _open_on_host(memory: Description, cleanup: ExitStack) -> _Region:
    name = _text(memory, "name", "expertly-[0-9a-f]{32}", "'expertly-' and 32 hexadecimal digits")
    # Not through SharedMemory, whose tracker would remove the sender's memory when this process ends.
    try:
        file = os.open(f"{_HOST_FOLDER}/{name}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        cleanup.callback(os.close, file)
        size = os.fstat(file).st_size
        if size < _ALIGNMENT:
            raise Error(f"shared memory {name} has {size} bytes, too few for a bucket")
        mapping = cleanup.enter_context(mmap.mmap(file, size, access=mmap.ACCESS_READ))
    except OSError as error:
        raise Error(
            f"cannot open shared memory {name}: {error.strerror}; its sender must be alive on this machine, "
            "with the bucket open"
        ) from None
    return _Region(_address(mapping), size, "cpu")


def _open_on_gpu(memory: Description, cleanup: ExitStack) -> _Region:
    gpu = _text(memory, "gpu", "[0-9a-f]{32}", "32 hexadecimal digits")
    handle = _text(memory, "handle", "[0-9a-f]{128}", "128 hexadecimal digits")
    if handle in _own_gpu_regions:
        return _own_gpu_regions[handle]
    opened = _core.IpcMemory.open(gpu, handle)
    cleanup.callback(opened.close)
    return _Region(opened.address, opened.size, opened.device)


def _field(record: Any, key: str, kind: type) -> Any:
    if not isinstance(record, dict) or type(record.get(key)) is not kind:
        raise Error(f"a bucket's description needs the {kind.__name__} {key!r} in {reprlib.repr(record)}")
    return record[key]


def _text(record: Any, key: str, pattern: str, meaning: str) -> str:
    text: str = _field(record, key, str)
    if not re.fullmatch(pattern, text):
        raise Error(f"a bucket's description has the {key} {reprlib.repr(text)}, which must be {meaning}")
    return text


def _described_tensor(entry: Any, region: _Region) -> _core.NamedTensor:
    name = _text(entry, "name", "[!-~]+", "printable ASCII")
    dtype, shape, offset = (
        _field(entry, "dtype", str),
        _field(entry, "shape", list),
        _field(entry, "offset", int),
    )
    element = element_bytes(name, dtype)
    if len(shape) > 8 or not all(type(size) is int and 0 <= size < 2**31 for size in shape):
        raise Error(f"tensor {name} has the impossible shape {reprlib.repr(shape)}")
    if offset % element or offset < _ALIGNMENT:
        raise Error(
            f"tensor {name} has offset {offset}, and needs a multiple of {element} from {_ALIGNMENT} up"
        )
    end = offset + math.prod(shape) * element
    if end > region.size:
        raise Error(
            f"tensor {name} lies in bytes {offset} to {end}, outside the bucket ({region.size} bytes)"
        )
    return _core.NamedTensor(name, region.tensor(offset, dtype, shape))
