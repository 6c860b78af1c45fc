"""What drafts gain at a simulated acceptance: python bench/drafts.py [PRESET] [FORMAT] [DEVICE]

The weights are random. Every kernel runs, but a draft is kept by chance, so no figure here is a real model's
gain. One load serves all the rows. Each is timed through LLM.stream, once all its streams are decoding.
"""

import sys
import time
from contextlib import closing
from typing import NamedTuple

import numpy as np

import expertly as ex
from expertly import _core
from expertly.bench.presets import PRESETS, config_folder

PROMPT_TOKENS, MAX_CONTEXT = 1024, 8192
CHANCE = 0.8105  # of keeping each draft, at which three of them give 3.0 tokens a step


class Load(NamedTuple):
    streams: int
    steps: int  # that are timed
    counts: range  # of drafts, to try beside the engine's own choice


LOADS = [Load(1, 150, range(1, 8)), Load(16, 40, range(1, 8)), Load(256, 30, range(0))]


class Decoding(NamedTuple):
    step_seconds: float
    drafts: float  # of one stream in one step
    tokens: float  # likewise


def decode(llm: ex.LLM, streams: int, untimed_steps: int, steps: int) -> Decoding:
    prompts = np.random.default_rng(0).integers(llm.info.vocab_size, size=(streams, PROMPT_TOKENS)).tolist()
    params = ex.SamplingParams(MAX_CONTEXT - PROMPT_TOKENS, temperature=1.0, ignore_eos=True)
    with closing(llm.stream(prompts, params)) as pieces:

        def advance(count: int) -> tuple[float, _core.EngineStats]:
            end = llm.stats().steps + count
            while llm.stats().steps < end:
                next(pieces)
            return time.perf_counter(), llm.stats()

        waiting = set(range(streams))
        while waiting:
            waiting.discard(next(pieces).index)
        (start, before), (end, after) = advance(untimed_steps), advance(steps)
    return Decoding(
        (end - start) / steps,
        (after.drafted_tokens - before.drafted_tokens) / (steps * streams),
        (after.generated_tokens - before.generated_tokens) / (steps * streams),
    )


def main(preset: str = "qwen3.5-35b-a3b", quantize: str = "fp8", device: str = "cuda") -> None:
    options = {"random_weights": True, "max_sequences": LOADS[-1].streams, "draft": "mtp"}
    with config_folder(PRESETS[preset]) as folder:
        llm = ex.LLM(folder, device, quantize, MAX_CONTEXT, **options)
    print(f"{preset} in {quantize} on {_core.hardware(llm.device)}; all acceptance is simulated")
    print("streams  draft_tokens  chance  drafts  tokens a step  ms a step  tokens/s  gain")
    for streams, steps, counts in LOADS:
        plain = None
        for count, chance in [(0, 0), *((count, CHANCE) for count in counts), (None, CHANCE), (None, 0)]:
            # As commands, these wait until the last row's streams have been cancelled.
            llm._call(_core.set_draft_tokens, llm._native, count)
            llm._call(_core.simulate_acceptance, llm._native, chance)
            # The engine's own choice needs time to settle, and retries failed drafts only now and then.
            run = decode(llm, streams, *((5, steps) if count is not None else (steps, 3 * steps)))
            rate = streams * run.tokens / run.step_seconds
            plain = plain or rate
            print(
                f"{streams:7}{count!s:>14}{chance:8.2f}{run.drafts:8.2f}{run.tokens:15.2f}"
                f"{run.step_seconds * 1e3:11.2f}{rate:10.0f}{rate / plain:6.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
