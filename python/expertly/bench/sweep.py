"""A decoding step at each batch size, on one engine, beside the time that reading its bytes would take."""

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from expertly import LLM, Error, _core
from expertly.arguments import filled
from expertly.report import kv_bytes

CLIFF = 1.15  # times the line between the nearest powers of two

_LEAST_STEPS, _MOST_STEPS = 5, 64
_LEAST_STEP_TOKENS = 128


class Step(NamedTuple):
    seconds: float
    experts: float  # touched, in the average layer
    bytes: float  # of the dense weights, the touched experts and the caches


def measure(llm: LLM, batches: Sequence[int], context: int, seconds: float) -> dict[int, Step]:
    """Each batch finds its prompts in the prefix cache. Reading them lowers a GPU's clock for a while, so
    the small batches, which draw the least power, follow that."""
    if (needed := context + 1 + _MOST_STEPS) > llm.max_context:
        raise Error(f"a sweep needs {needed} tokens in a sequence, and the context holds {llm.max_context}")
    prompts = np.random.default_rng(0).integers(llm.info.vocab_size, size=(max(batches), context + 1))
    _step(llm, prompts.tolist(), 0)
    return {batch: _step(llm, prompts[:batch].tolist(), seconds) for batch in sorted(batches)}


def _step(llm: LLM, prompts: list[list[int]], seconds: float) -> Step:
    engine, info = llm._native, llm.info
    length = len(prompts[0])
    # The first sequences already decode while the others' prompts are read.
    tokens = _MOST_STEPS + len(prompts) * length // _LEAST_STEP_TOKENS
    params = filled(_core.SamplingParams(), max_tokens=tokens, ignore_eos=True)
    requests = [engine.submit(prompt, params) for prompt in prompts]
    waiting = set(requests)
    while waiting:
        waiting -= set(engine.step().requests)
    engine.step()  # it was launched while its graph was new
    engine.expert_load(True)

    # Each call launches a step and waits for the one before, so the counting between calls costs no time.
    ends = [time.perf_counter()]
    touched: list[float] = []
    while len(touched) < _LEAST_STEPS or (ends[-1] - ends[0] < seconds and len(touched) < _MOST_STEPS - 4):
        if len(engine.step().requests) != len(prompts):
            raise Error(f"the engine cannot keep {len(prompts)} sequences of {length} tokens running at once")
        ends.append(time.perf_counter())
        touched.append(np.count_nonzero(engine.expert_load(True)) / max(info.moe_layers, 1))
    for request in requests:
        engine.cancel(request)

    experts = statistics.mean(touched)
    read = weight_bytes(info, experts) + len(prompts) * cache_bytes(info, length + len(touched) // 2)
    return Step(statistics.median(later - earlier for earlier, later in pairwise(ends)), experts, read)


def weight_bytes(info: _core.ModelInfo, experts: float) -> float:
    """What a step reads if it touches so many experts in each layer."""
    if info.moe is None:
        return info.active_bytes
    return info.active_bytes + info.routed_bytes * (experts - info.moe.routing.top_k) / info.moe.num_experts


def cache_bytes(info: _core.ModelInfo, length: int) -> int:
    """What a sequence of this length reads for its next token."""
    return info.state_bytes + kv_bytes(info, length)


def cliffs(seconds: Mapping[int, float], batch: int) -> Iterator[str]:
    """What is wrong with this batch size's time, as far as its neighbours were measured."""
    below, above = (1 << (batch - 1).bit_length()) // 2, 1 << batch.bit_length()
    if below in seconds and above in seconds:
        line = np.interp(batch, [below, above], [seconds[below], seconds[above]])
        if seconds[batch] > CLIFF * line:
            yield f"{seconds[batch] / line:.2f} times the line from {below} to {above}"
    if before := max((size for size in seconds if size < batch), default=0):
        loss = 1 - batch / seconds[batch] / (before / seconds[before])
        if loss > 0:
            yield f"{loss:.1%} fewer tokens than {before}"


def table(steps: Mapping[int, Step], ceiling: float | None) -> Iterator[str]:
    """`ceiling` is the bytes that the device can read in a second, if that is known."""
    line = "{:>5} {:>8} {:>8} {:>7} {:>7} {:>5}  {}".format
    yield line("batch", "step_us", "tokens/s", "experts", "limit", "share", "cliff")
    seconds = {batch: step.seconds for batch, step in steps.items()}
    for batch, step in sorted(steps.items()):
        rate, limit = batch / step.seconds, batch * (ceiling or 0) / step.bytes
        figures = [f"{step.seconds * 1e6:.0f}", f"{rate:.0f}", f"{step.experts:.1f}"]
        figures += [f"{limit:.0f}", f"{rate / limit:.0%}"] if limit else ["-", "-"]
        yield line(batch, *figures, "; ".join(cliffs(seconds, batch))).rstrip()
