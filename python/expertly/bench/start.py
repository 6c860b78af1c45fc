"""From the start of a process to its first token."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from expertly import Error, _core, hub, preflight
from expertly.bench.meters import seconds
from expertly.bench.presets import Config, find_preset
from expertly.quantize.shards import Entry, Shards
from expertly.report import human_bytes

_SHARDS = 16
_BLOCK_BYTES = 16 << 20

# Not a module of this package, whose import is one of the things to time. All processes share the clock.
_CHILD = """
import time
marks = {"python": time.monotonic()}
import json, sys
import expertly as ex
marks["imports"] = time.monotonic()
folder, device, quantize = json.loads(sys.argv[1])

def progress(done, total):
    marks.setdefault("planning", time.monotonic())
    marks["weights"] = time.monotonic()

try:
    ex._core.free_memory(ex._core.resolve_device(device))
    marks["device"] = time.monotonic()
    llm = ex.LLM(folder, device, quantize, progress=progress)
    marks["KV cache"] = time.monotonic()
    llm.generate([list(range(16))], ex.SamplingParams(max_tokens=1))
    marks["first token"] = time.monotonic()
except ex.Error as error:
    sys.exit(str(error))
print(json.dumps(marks))
"""


def measure(
    model: str, directory: Path | None, repeats: int, device: str, quantize: str | None
) -> Iterator[tuple[str, str]]:
    with ExitStack() as stack:
        if config := _config_of(model):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=directory)))
            taken = seconds(lambda: write_random_checkpoint(config, folder))
            yield "written", f"random BF16 weights, in {taken:.1f} s"
        else:
            folder = hub.resolve(model, check=preflight.check_family)
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        yield "files", human_bytes(size)
        for run in range(1, repeats + 1):
            stages = _time_process(folder, device, quantize)
            yield f"start {run}", f"{sum(stages.values()):.2f} s"
            for name, taken in stages.items():
                rate = f", {size / taken / 1e9:.1f} GB/s" if name == "weights" else ""
                yield f"  {name}", f"{taken:.2f} s{rate}"
    # Last, so that the first process finds the driver as cold as it was.
    yield "hardware", _core.hardware(_core.resolve_device(device))


def write_random_checkpoint(config: Config, folder: Path) -> None:
    """Matrices repeat one random block, each from a place of its own. Vectors are ones."""
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    (folder / "config.json").write_text(json.dumps(plain))
    entries = [Entry(name, "bfloat16", tuple(shape)) for name, shape in _core.needed_tensors(folder)]
    total, free = sum(entry.nbytes for entry in entries), shutil.disk_usage(folder).free
    if total > free:
        raise Error(f"the checkpoint takes {human_bytes(total)}, and {folder.parent} has {human_bytes(free)}")
    shards = Shards(folder, ([entry] for entry in entries), total // _SHARDS)

    random = np.random.default_rng(0)
    values = 0.02 * random.standard_normal(min(total, _BLOCK_BYTES), np.float32)
    block = (values.view(np.uint32) >> 16).astype(np.uint16)
    half = len(block) // 2
    starts = dict(zip(entries, random.integers(half, size=len(entries)), strict=True))

    def fill(shard: Sequence[Entry]) -> None:
        for entry in shard:
            ones = len(entry.shape) == 1
            data = np.full(entry.shape, 0x3F80, np.uint16) if ones else block[starts[entry] :][:half]
            for offset in range(0, entry.nbytes, data.nbytes):
                shards.write(entry.name, offset, data[: (entry.nbytes - offset) // 2])

    # A file takes one writer at a time.
    with ThreadPoolExecutor(len(shards.contents)) as pool:
        list(pool.map(fill, shards.contents))


def _config_of(model: str) -> Config | None:
    if not Path(model).is_file():
        return find_preset(model)
    _core.inspect(Path(model), None)  # says what is wrong with it
    config: Config = json.loads(Path(model).read_bytes())
    return config


def _time_process(folder: Path, device: str, quantize: str | None) -> dict[str, float]:
    command = [sys.executable, "-c", _CHILD, json.dumps([str(folder), device, quantize])]
    start = time.monotonic()
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode:
        raise Error(child.stderr.strip().rpartition("\n")[2] or f"the process ended with {child.returncode}")
    marks: dict[str, float] = json.loads(child.stdout)
    return {
        name: end - begin for (name, end), begin in zip(marks.items(), [start, *marks.values()], strict=False)
    }
