"""Buckets that a trainer hands to an engine in another process: CUDA IPC on a GPU, shared memory on a CPU.

A description is plain JSON:

    {"memory": {"kind": "host", "name": ...} or {"kind": "cuda", "gpu": ..., "handle": ...},
     "serial": 7,
     "tensors": [{"name": ..., "dtype": "bfloat16", "shape": [64, 2048], "offset": 256}, ...]}

The memory starts with the serial, as an int64. The sender raises it before it writes, so the engine can
tell that a description is stale.
"""

from __future__ import annotations

import os
import re
import reprlib
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from expertly import _core, arrays, regions
from expertly.arguments import whole
from expertly.arrays import Array, NamedArrays
from expertly.dtypes import DTYPES, tensor_bytes
from expertly.errors import Error
from expertly.policy import finishing

Description = dict[str, Any]

_ALIGNMENT = 256  # of each tensor; the serial has the first such block to itself


class SharedBucket:
    """`size` bytes that the trainer owns, and fills again once the engine has loaded the last description."""

    def __init__(self, size: int, device: str = "auto") -> None:
        self.size = whole("size", size, bits=48)
        if self.size < 1:
            raise Error(f"size is {size}, and must be at least 1")
        self.device: str = _core.resolve_device(str(device))
        self._serial = 0
        self._room = _round_up(self.size)
        with ExitStack() as cleanup:
            self._region, self._memory = regions.create(_ALIGNMENT + self._room, self.device, cleanup)
            self._close = weakref.finalize(self, _close_in_owner, cleanup.pop_all(), os.getpid())

    def pack(self, tensors: NamedArrays) -> Description:
        """Copies tensors in, from any device, and describes them for Refit.load_shared."""
        pairs = list(arrays.named_pairs(tensors))
        spans = [_span(name, array) for name, array in pairs]
        if sum(spans) > self._room:
            raise Error(f"the tensors take {sum(spans)} bytes, and the bucket holds {self.size}")
        description = self._begin()
        for (name, array), offset in zip(pairs, accumulate(spans, initial=0), strict=False):
            self._add(description, name, array, offset)
        return description

    def pack_in_turns(self, tensors: NamedArrays) -> Iterator[Description]:
        """As many packs as the tensors need. Each must be loaded before the next is asked for.

        Each tensor is copied before the next is taken, so their source may free or reuse its memory.
        """
        description, used = None, 0
        with finishing(tensors):
            for name, array in arrays.named_pairs(tensors):
                span = _span(name, array)
                if span > self._room:
                    raise Error(f"tensor {name} takes {span} bytes, and the bucket holds {self.size}")
                if description and used + span > self._room:
                    yield description
                    description, used = None, 0
                description = description or self._begin()
                self._add(description, name, array, used)
                used += span
        if description:
            yield description

    def _begin(self) -> Description:
        self._require_open()
        self._serial += 1
        _write_serial(self._region, self._serial)
        return {"memory": dict(self._memory), "serial": self._serial, "tensors": []}

    def _add(self, description: Description, name: str, array: Array, used: int) -> None:
        self._require_open()
        dtype, shape, offset = arrays.dtype_name(array), list(array.shape), _ALIGNMENT + used
        source = arrays.packed(array, dtype).reshape(-1)
        (view,), _alive = arrays.named_views({name: source})  # waits for the stream that writes it
        _core.copy(self._region.tensor(offset, dtype, [len(source)]), view.tensor)
        description["tensors"].append({"name": name, "dtype": dtype, "shape": shape, "offset": offset})

    def _require_open(self) -> None:
        if not self._close.alive:
            raise Error("this bucket is closed")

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
    _region: regions.Region
    _serial: int

    def require_current(self) -> None:
        if (found := _read_serial(self._region)) != self._serial:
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
    with ExitStack() as cleanup:
        region = _described_region(memory, cleanup)
        bucket = OpenBucket([_described_tensor(entry, region) for entry in entries], region, serial)
        bucket.require_current()
        yield bucket


def _read_serial(region: regions.Region) -> int:
    serial = np.zeros(1, np.int64)
    _core.copy(arrays.view("serial", serial), region.tensor(0, "int64", [1]))
    return int(serial[0])


def _write_serial(region: regions.Region, value: int) -> None:
    serial = np.array([value], np.int64)
    _core.copy(region.tensor(0, "int64", [1]), arrays.view("serial", serial))


def _round_up(size: int) -> int:
    return size + -size % _ALIGNMENT


def _span(name: str, array: Array) -> int:
    arrays.require_array(f"tensor {name}", array)
    return _round_up(tensor_bytes(name, arrays.dtype_name(array), list(array.shape)))


def _close_in_owner(cleanup: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked worker
        cleanup.close()


def _field(record: Any, key: str, kind: type) -> Any:
    if not isinstance(record, dict) or type(record.get(key)) is not kind:
        raise Error(f"a bucket's description needs the {kind.__name__} {key!r} in {reprlib.repr(record)}")
    return record[key]


def _text(record: Any, key: str, pattern: str, meaning: str) -> str:
    text: str = _field(record, key, str)
    if not re.fullmatch(pattern, text):
        raise Error(f"a bucket's description has the {key} {reprlib.repr(text)}, which must be {meaning}")
    return text


def _described_region(memory: Description, cleanup: ExitStack) -> regions.Region:
    if _text(memory, "kind", "host|cuda", "'host' or 'cuda'") == "host":
        name = _text(memory, "name", "expertly-[0-9a-f]{32}", "'expertly-' and 32 hexadecimal digits")
        return regions.open_on_host(name, _ALIGNMENT, cleanup)
    gpu = _text(memory, "gpu", "[0-9a-f]{32}", "32 hexadecimal digits")
    handle = _text(memory, "handle", "[0-9a-f]{128}", "128 hexadecimal digits")
    return regions.open_on_gpu(gpu, handle, cleanup)


def _described_tensor(entry: Any, region: regions.Region) -> _core.NamedTensor:
    name = _text(entry, "name", "[!-~]+", "printable ASCII")
    dtype, shape = _field(entry, "dtype", str), _field(entry, "shape", list)
    offset = _field(entry, "offset", int)
    end = offset + tensor_bytes(name, dtype, shape)
    element = DTYPES[dtype].itemsize
    if offset % element or offset < _ALIGNMENT:
        raise Error(
            f"tensor {name} has offset {offset}, and needs a multiple of {element} from {_ALIGNMENT} up"
        )
    if end > region.size:
        raise Error(
            f"tensor {name} lies in bytes {offset} to {end}, outside the bucket ({region.size} bytes)"
        )
    return _core.NamedTensor(name, region.tensor(offset, dtype, shape))
