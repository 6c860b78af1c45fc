"""A whole model: loading, reading prompts and decoding."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from expertly import LLM, Error, SamplingParams, _core
from expertly.bench.cards import READ_BYTES_PER_S, card
from expertly.bench.meters import MemoryMeter
from expertly.bench.presets import checkpoint_or_preset
from expertly.bench.sweep import cache_bytes
from expertly.report import human_bytes

_WARM_UP_PROMPTS = 256


def measure(
    model: str,
    batches: Sequence[int],
    prompt_tokens: int,
    params: SamplingParams,
    *,
    repeats: int,
    device: str,
    random_weights: bool,
    simulated_acceptance: float | None = None,
    **engine_options: Any,
) -> Iterator[tuple[str, str]]:
    source = checkpoint_or_preset(model, random_weights)
    with source as (folder, random_weights), MemoryMeter(device, interval=0.02) as memory:
        start = time.perf_counter()
        llm = LLM(folder, device, random_weights=random_weights, **engine_options)
        load_time = time.perf_counter() - start
    if (needed := prompt_tokens + params.max_tokens) > llm.max_context:
        raise Error(f"the prompt and output have {needed} tokens, and the context holds {llm.max_context}")
    simulated = simulated_acceptance is not None
    if simulated_acceptance is not None:
        _core.simulate_acceptance(llm._native, simulated_acceptance)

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
        prompts = (
            random.integers(llm.info.vocab_size, size=(batch, prompt_tokens)).tolist() for _ in count()
        )
        spread = _warm_up(llm, next(prompts)[:_WARM_UP_PROMPTS], params)
        before = llm.stats()
        runs, step_times = zip(*(_run(llm, next(prompts), params) for _ in range(repeats)), strict=True)
        rates = Rates(*map(statistics.median, zip(*runs, strict=True)))
        figures = [f"{name} {rate:.1f} tokens/s" for name, rate in rates._asdict().items() if rate]
        label = f" (simulated acceptance of {simulated_acceptance:g})" if simulated else ""
        yield f"batch {batch}", ", ".join(figures) + label
        if engine_options.get("draft") and rates.decode:
            gain = _drafts(before, llm.stats(), batch * repeats, statistics.median(step_times))
            yield "  drafts", "simulated: " * simulated + gain
        elif batch == 1 and rates.decode and (ceiling := READ_BYTES_PER_S.get(card(device))):
            read = llm.info.active_bytes + cache_bytes(llm.info, prompt_tokens + params.max_tokens // 2)
            yield (
                "  reads",
                f"{human_bytes(read)} a token, {rates.decode * read / ceiling:.0%} of the ceiling",
            )
        if batch > 1 and spread is not None:
            yield "  experts", f"a step touches at least {spread:.0%} of each layer's"


class Rates(NamedTuple):
    prompt: float  # until every prompt has given its first token
    decode: float  # from then on
    overall: float  # output tokens over the whole time


def _run(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> tuple[Rates, float]:
    """Also returns the seconds of a decoding step."""
    start = time.perf_counter()
    pieces = llm.stream(prompts, params)
    waiting = set(range(len(prompts)))
    while waiting:
        waiting.discard(next(pieces).index)
    all_begun, steps = time.perf_counter(), llm.stats().steps
    later = sum(1 for _ in pieces)
    end = time.perf_counter()
    rates = Rates(
        sum(map(len, prompts)) / (all_begun - start),
        later / (end - all_begun),
        len(prompts) * params.max_tokens / (end - start),
    )
    return rates, (end - all_begun) / (llm.stats().steps - steps + 1)  # one was already under way


def _drafts(before: _core.EngineStats, after: _core.EngineStats, requests: int, step_time: float) -> str:
    decoded = after.generated_tokens - before.generated_tokens - requests
    steps = decoded - (after.accepted_tokens - before.accepted_tokens)  # of each sequence, in all
    drafts = (after.drafted_tokens - before.drafted_tokens) / steps
    return f"{decoded / steps:.2f} tokens a step of {step_time * 1e3:.2f} ms, with {drafts:.2f} drafts"


def _warm_up(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> float | None:
    """Returns the least share of a layer's experts that the prompts' first decoding step touches."""
    short = replace(params, max_tokens=min(params.max_tokens, 4), return_experts=True)
    chosen = [result.outputs[0].experts for result in llm.generate(prompts, short)]
    if llm.info.moe is None or short.max_tokens == 1:
        return None
    step = np.stack([experts[len(prompts[0])] for experts in chosen if experts is not None], axis=1)
    return min(len(np.unique(layer)) for layer in step) / llm.info.moe.num_experts
