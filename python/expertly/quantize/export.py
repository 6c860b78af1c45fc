"""Streams a checkpoint into a new folder, which appears only when it is whole."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from expertly import _core, hub
from expertly.errors import Error
from expertly.progress import Progress, byte_progress, require_progress
from expertly.quantize.folder import new_folder, require_vacant
from expertly.quantize.plan import Output, Plan
from expertly.quantize.schemes import quantization_config
from expertly.quantize.shards import Entry, Shards

_COPY_BYTES = 16 << 20
_SIDE_FILES = ("*.json", "*.jinja", "*/*.jinja", "*.model", "*.py", "*.txt", "LICENSE*", "NOTICE*")
_STALE_FILES = (
    "config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quantization_config.json",
    "*.index.json",
)


@dataclass(frozen=True)
class LayerReport:
    layer: str
    relative_error: float  # the L2 norm of the change in its converted matrices, over their norm before


def quantize_checkpoint(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    format: str,
    *,
    quantize_head: str | None = None,
    progress: Progress = None,
) -> list[LayerReport]:
    """Writes `model` to the new folder `out` in `format`. By default, progress shows only on a terminal.

    The output head is converted only if `quantize_head` names that format too.
    """
    if not isinstance(out, str | os.PathLike):
        raise Error(f"out is {out!r}, and must be a folder's path")
    require_progress(progress)
    format = str(format)
    _core.parse_format(format)
    if quantize_head is not None and str(quantize_head) != format:
        raise Error(
            f"quantize_head is {quantize_head!r:.80}, but an export has one format, here {format}: "
            "give the head another as the model loads"
        )
    try:
        target = Path(out).expanduser().resolve()

        def check(config: Path) -> None:
            require_vacant(target, config.parent)
            _core.inspect(config, None)

        source = hub.resolve(model, progress=progress is not False, check=check)
        require_vacant(target, source)
        with new_folder(target) as folder:
            exporter = _core.Exporter(source)
            config = json.loads((source / "config.json").read_bytes())
            plan = Plan(exporter, config, format, converts_head=quantize_head is not None)
            with byte_progress("Quantising", progress) as update:
                errors = _write_weights(exporter, plan, folder, update)
            _copy_side_files(source, folder)
            (folder / "config.json").write_text(json.dumps(_config(config, plan, format), indent=2) + "\n")
    except OSError as error:
        raise Error(f"cannot export to {os.fspath(out)}: {error}") from error
    return errors


def _write_weights(
    exporter: _core.Exporter, plan: Plan, folder: Path, update: Callable[[int, int], None]
) -> list[LayerReport]:
    copies = [Entry(tensor.name, tensor.dtype, tuple(tensor.shape)) for tensor in plan.copies]
    modules = [[entry] for entry in copies] + [list(output.entries().values()) for output in plan.outputs]
    shards = Shards(folder, modules)
    total, done = sum(entry.nbytes for entries in modules for entry in entries), 0

    def write(name: str, offset: int, data: Any) -> None:
        nonlocal done
        shards.write(name, offset, data)
        done += memoryview(data).nbytes
        update(done, total)

    for tensor, entry in zip(plan.copies, copies, strict=True):
        for offset, chunk in _chunks(tensor, entry.nbytes):
            write(entry.name, offset, chunk)

    errors: dict[str, float] = defaultdict(float)
    norms: dict[str, float] = defaultdict(float)
    for product in plan.products():
        peak = _shared_peak(exporter, product)
        for output in product:
            layer = re.sub(r"(layers\.\d+)\..*", r"\1", output.name)
            for expert, matrices in enumerate(output.experts):
                parts = [exporter.convert(m.slot, _core.parse_format(output.format), peak) for m in matrices]
                errors[layer] += sum(part.error for part in parts)
                norms[layer] += sum(part.norm for part in parts)
                for role, entry in output.entries().items():
                    write(
                        entry.name, expert * entry.nbytes // len(output.experts), output.contents(role, parts)
                    )
                del parts  # before the next are made
    return [LayerReport(layer, math.sqrt(error / (norms[layer] or 1))) for layer, error in errors.items()]


def _shared_peak(exporter: _core.Exporter, product: list[Output]) -> float | None:
    """Other engines keep one NVFP4 global scale for the matrices that they fuse."""
    if product[0].format != "nvfp4" or len(product) == 1:
        return None
    return max(exporter.peak(output.experts[0][0].slot) for output in product)


def _chunks(tensor: _core.StoredTensor, size: int) -> Iterator[tuple[int, bytes]]:
    with tensor.file.open("rb") as file:
        file.seek(tensor.offset)
        for offset in range(0, size, _COPY_BYTES):
            wanted = min(_COPY_BYTES, size - offset)
            chunk = file.read(wanted)
            if len(chunk) < wanted:
                raise Error(f"{tensor.file} is truncated: it ends inside tensor {tensor.name}")
            yield offset, chunk


def _copy_side_files(source: Path, folder: Path) -> None:
    for path in {path for pattern in _SIDE_FILES for path in source.glob(pattern)}:
        if path.is_file() and not any(path.match(pattern) for pattern in _STALE_FILES):
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _config(config: dict[str, Any], plan: Plan, format: str) -> dict[str, Any]:
    for section in (config, config.get("text_config") or {}):
        for key in ("quantization_config", "expert_dtype"):
            section.pop(key, None)
        for key in section.keys() & {
            "num_nextn_predict_layers",
            "num_mtp_layers",
            "num_mtp_modules",
            "mtp_num_hidden_layers",
        }:
            section[key] = plan.mtp_heads
        if plan.has_head and section.get("tie_word_embeddings"):
            section["tie_word_embeddings"] = False  # other engines would believe it, and drop the head
        if format == "bf16":
            section.update(dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, "bfloat16"))
    if format != "bf16":
        config["quantization_config"] = quantization_config(plan.family, format, plan.ignored())
    return config
