"""A whole model: loading, reading prompts and decoding."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from expertly import LLM, Error, SamplingParams, _core, hub
from expertly.bench.meters import MemoryMeter, seconds, warm_median
from expertly.bench.presets import PRESETS, config_folder
from expertly.report import human_bytes


def measure(
    model: str,
    batches: Sequence[int],
    prompt_tokens: int,
    params: SamplingParams,
    *,
    repeats: int,
    device: str,
    quantize: str | None,
    max_context: int | None,
    random_weights: bool,
) -> Iterator[tuple[str, str]]:
    preset = None if Path(model).exists() else PRESETS.get(model)
    random_weights = random_weights or preset is not None
    source = config_folder(preset) if preset else nullcontext(hub.resolve(model, weights=not random_weights))
    with source as folder, MemoryMeter(device, interval=0.02) as memory:
        start = time.perf_counter()
        llm = LLM(folder, device, quantize, max_context, random_weights=random_weights)
        load_time = time.perf_counter() - start
    if (needed := prompt_tokens + params.max_tokens) > llm.max_context:
        raise Error(f"the prompt and output have {needed} tokens, and the context holds {llm.max_context}")

    weights = llm.info.weight_bytes
    # The CPU's cache takes memory only as it fills.
    cache = 0 if device == "cpu" else llm.cache_bytes
    yield "model", f"{model} ({', '.join(llm.info.bytes_by_format)}) on {_core.hardware(device)}"
    yield "load", f"{load_time:.2f} s" + (", with random weights" if random_weights else "")
    yield "weights", human_bytes(weights)
    peak = memory.peak - cache
    yield "load peak", f"{human_bytes(peak)}, {peak / weights:.2f} times the weights, with scratch"
    yield "KV cache", f"{human_bytes(llm.cache_bytes)} more"

    random = np.random.default_rng(0)
    for batch in batches:
        shape = (batch, prompt_tokens)
        prompt = warm_median(partial(_prompt_rate, llm, random, shape, params), repeats)
        decode = warm_median(partial(_decode_rate, llm, random, shape, params), repeats)
        yield f"batch {batch}", f"prompt {prompt:.0f} tokens/s, decode {decode:.1f} tokens/s"


def _prompt_rate(
    llm: LLM, random: np.random.Generator, shape: tuple[int, int], params: SamplingParams
) -> float:
    prompts = random.integers(llm.info.vocab_size, size=shape).tolist()
    return shape[0] * shape[1] / seconds(lambda: llm.generate(prompts, replace(params, max_tokens=1)))


def _decode_rate(
    llm: LLM, random: np.random.Generator, shape: tuple[int, int], params: SamplingParams
) -> float:
    """The clock starts once every prompt has given its first token."""
    pieces = llm.stream(random.integers(llm.info.vocab_size, size=shape).tolist(), params)
    waiting = set(range(shape[0]))
    while waiting:
        waiting.discard(next(pieces).index)
    start = time.perf_counter()
    tokens = sum(1 for _ in pieces)
    return tokens / (time.perf_counter() - start)
