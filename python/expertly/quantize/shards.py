"""Safetensors shards whose tensors are declared first and filled piece by piece, so none is held whole."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from expertly.dtypes import DTYPES

SHARD_BYTES = 5 << 30


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


class Shards:
    def __init__(self, folder: Path, modules: Iterable[list[Entry]], shard_bytes: int | None = None) -> None:
        """Writes the headers and the index. A module's tensors share a shard, as some readers require."""
        shards: list[list[Entry]] = [[]]
        total = used = 0
        for entries in modules:
            size = sum(entry.nbytes for entry in entries)
            if used and used + size > (shard_bytes or SHARD_BYTES):
                shards.append([])
                used = 0
            shards[-1] += entries
            used += size
            total += size

        self.contents = shards
        self._places: dict[str, tuple[Path, int]] = {}
        if len(shards) == 1:
            self._start(folder / "model.safetensors", shards[0])
            return
        for number, entries in enumerate(shards, 1):
            self._start(folder / f"model-{number:05}-of-{len(shards):05}.safetensors", entries)
        files = {name: path.name for name, (path, _) in sorted(self._places.items())}
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")

    def write(self, name: str, offset: int, data: bytes | NDArray[Any]) -> None:
        path, start = self._places[name]
        with path.open("r+b") as file:
            file.seek(start + offset)
            file.write(data if isinstance(data, bytes) else data.data)

    def _start(self, path: Path, entries: list[Entry]) -> None:
        header: dict[str, Any] = {}
        end = 0
        # The format allows no padding, so the widest dtypes go first to keep every tensor aligned.
        for entry in sorted(entries, key=lambda entry: -entry.itemsize):
            start, end = end, end + entry.nbytes
            dtype = DTYPES[entry.dtype].safetensors_name
            header[entry.name] = {"dtype": dtype, "shape": entry.shape, "data_offsets": [start, end]}
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        for name, described in header.items():
            self._places[name] = path, 8 + len(text) + described["data_offsets"][0]
