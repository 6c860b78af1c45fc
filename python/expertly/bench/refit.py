"""Refits of a qwen3_moe model from a trainer's BF16 tensors, and what sleep gives back."""

import json
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import torch

from expertly import LLM, Error, _core, hub
from expertly.bench.meters import MemoryMeter, seconds, warm_median
from expertly.bench.presets import Config, config_folder, find_preset
from expertly.report import human_bytes

Bucket = dict[str, torch.Tensor]
Facts = Iterator[tuple[str, str]]

_SOAK_LAYERS = 2
_CONTEXT = 512
_BLOCK = 128


def measure(model: str, formats: Sequence[str], repeats: int, soak: int, device: str) -> Facts:
    config = _read_config(model)
    buckets = _buckets(config, device)
    sources = {device: buckets}
    size = sum(tensor.nbytes for bucket in buckets for tensor in bucket.values())
    yield "model", f"{model} on {_core.hardware(device)}"
    yield "a refit", f"{sum(map(len, buckets))} tensors, {human_bytes(size)}, in {len(buckets)} buckets"
    link_rate = None
    if device != "cpu":
        sources["pinned"] = _converted(buckets, lambda tensor: tensor.cpu().pin_memory())
        link_rate = _link_rates(device)[0]
        yield "host to device", f"{link_rate / 1e9:.1f} GB/s"

    for weight_format in formats:
        llm = _engine(config, weight_format, device)
        for source, tensors in sources.items():
            refit = partial(_refit, llm, tensors)
            with MemoryMeter(device) as memory:  # apart from the timed runs, which the watcher would slow
                refit()
            time = warm_median(partial(seconds, refit), repeats)
            rate = f"{size / time / 1e9:.1f} GB/s"
            if link_rate and source == "pinned":
                rate += f" ({size / time / link_rate:.0%} of host to device)"
            yield (
                f"{source} to {weight_format}",
                f"{time:.3f} s, {rate}, peak extra {human_bytes(memory.peak)}",
            )
        if device != "cpu":
            yield f"parking in {weight_format}", _park(llm, repeats)
            yield f"sleep in {weight_format}", _sleep(llm)
        del llm, refit

    layers = min(config["num_hidden_layers"], _SOAK_LAYERS)
    yield "resmoothing to fp8-ue8m0", _soak(config | {"num_hidden_layers": layers}, soak, device)


def _read_config(model: str) -> Config:
    if (config := find_preset(model)) is None:
        path = hub.resolve(model, weights=False)
        _core.inspect(path, None)
        config = json.loads((path if path.is_file() else path / "config.json").read_bytes())
    if config.get("model_type") != "qwen3_moe":
        raise Error(f"the refit benchmark takes a qwen3_moe model, and {model} is {config.get('model_type')}")
    return config


def _engine(config: Config, weight_format: str, device: str) -> LLM:
    torch.cuda.empty_cache()
    context = min(_CONTEXT, config["max_position_embeddings"])
    with config_folder(config) as folder:
        return LLM(folder, device, weight_format, context, random_weights=True)


def _refit(llm: LLM, buckets: Sequence[Bucket]) -> None:
    with llm.refit() as refit:
        for bucket in buckets:
            refit.load(bucket)


def _buckets(config: Config, device: str) -> list[Bucket]:
    """A bucket for each layer and one for the rest. Layers share their memory, to fit beside the engine."""
    generator = torch.Generator(device).manual_seed(0)

    @cache
    def random(part: str, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=0.02, generator=generator)

    with config_folder(config) as folder:
        needed = _core.needed_tensors(folder)
    buckets: dict[str, Bucket] = {}
    for name, shape in needed:
        if name.endswith("e_score_correction_bias"):  # optional, and this family has none
            continue
        found = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
        layer, part = found.groups() if found else ("", "")
        buckets.setdefault(layer, {})[name] = random(part, tuple(shape))
    return list(buckets.values())


def _converted(buckets: Sequence[Bucket], convert: Callable[[torch.Tensor], torch.Tensor]) -> list[Bucket]:
    once = cache(convert)  # tensors hash by identity, so the shared ones stay shared
    return [{name: once(tensor) for name, tensor in bucket.items()} for bucket in buckets]


def _copy_rate(source: torch.Tensor, target: torch.Tensor) -> float:
    return source.nbytes / warm_median(partial(seconds, lambda: target.copy_(source)), 5)


@cache
def _link_rates(device: str) -> tuple[float, float]:
    """Of a plain copy of pinned memory: to the device, and back."""
    on_host = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    on_device = torch.empty_like(on_host, device=device)
    return _copy_rate(on_host, on_device), _copy_rate(on_device, on_host)


def _park(llm: LLM, repeats: int) -> str:
    """The first time also pins the host's memory, so it is shown apart."""
    sums, size = llm.checksums(), llm.info.weight_bytes
    rounds = [(seconds(partial(llm.sleep, weights="host")), seconds(llm.wake)) for _ in range(1 + repeats)]
    if llm.checksums() != sums:
        raise Error("parking changed the weights")
    park, wake = map(statistics.median, zip(*rounds[1:], strict=True))
    to_device, to_host = _link_rates(llm.device)
    return (
        f"{park:.3f} s ({size / park / to_host:.0%} of device to host; {rounds[0][0]:.2f} s the first time), "
        f"and {wake:.3f} s to wake ({size / wake / to_device:.0%} of host to device)"
    )


def _sleep(llm: LLM) -> str:
    memory = MemoryMeter(llm.device)
    llm.sleep()
    cache_freed = -memory.taken()
    llm.wake()
    llm.sleep(weights=True)
    weights_freed = -memory.taken() - cache_freed
    return (
        f"frees {cache_freed / llm.cache_bytes:.1%} of the KV cache's {human_bytes(llm.cache_bytes)} (with "
        f"scratch), and {weights_freed / llm.info.weight_bytes:.1%} of the weights' "
        f"{human_bytes(llm.info.weight_bytes)}"
    )


def _soak(config: Config, refits: int, device: str) -> str:
    """The experts come as FP8 with scales that are no powers of two, so every commit resmooths them."""
    buckets = _buckets(config, device)
    for bucket in buckets:
        for name in [name for name in bucket if ".experts." in name]:
            blocks = [-(-size // _BLOCK) for size in bucket[name].shape]
            bucket[f"{name}_scale_inv"] = torch.full(blocks, 0.003, device=device)
            bucket[name] = (bucket[name] / 0.003).to(torch.float8_e4m3fn)
    llm = _engine(config, "fp8-ue8m0", device)
    levels = []
    with MemoryMeter(device) as memory:
        for _ in range(refits):
            _refit(llm, buckets)
            levels.append(memory.taken())
    return (
        f"peak extra {human_bytes(memory.peak)} over {refits} refits of {llm.info.layers} layers; "
        f"growth from the first to the last {human_bytes(levels[-1] - levels[0])}"
    )
