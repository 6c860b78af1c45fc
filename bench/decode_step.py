"""Where one decoding step's time goes: python bench/decode_step.py PRESET [FORMAT]

Kernels overlap, so each is given the time from the end of the one before it to its own end.
"""

import re
import statistics
import sys
from itertools import pairwise

from torch.profiler import ProfilerActivity, profile

import expertly as ex
from expertly.bench.presets import PRESETS, config_folder

CONTEXT = 1024
FIRST_KERNEL = "BeginStep"


def kernel_ends(llm: ex.LLM) -> list[tuple[int, str]]:
    prompt, params = list(range(CONTEXT)), ex.SamplingParams(6, ignore_eos=True)
    llm.generate([prompt], params)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        llm.generate([prompt], params)
    events = profiler.profiler.kineto_results.events()
    return sorted(
        (event.start_ns() + event.duration_ns(), FIRST_KERNEL if FIRST_KERNEL in event.name() else found[1])
        for event in events
        if event.device_type().name == "CUDA" and (found := re.search(r"(\w+)_kernel", event.name()))
    )


def main(preset: str, quantize: str | None = None) -> None:
    with config_folder(PRESETS[preset]) as folder:
        llm = ex.LLM(folder, "cuda", quantize, random_weights=True)
    ends = kernel_ends(llm)
    starts = [i for i, (_, name) in enumerate(ends) if name == FIRST_KERNEL]
    step = ends[starts[-3] - 1 : starts[-2]]
    names = [name for _, name in step[1:]]
    times = [(later - earlier) / 1e3 for (earlier, _), (later, _) in pairwise(step)]

    attentions = [i for i, name in enumerate(names) if name == "attention"][1:]  # the first layer differs
    period = attentions[1] - attentions[0]
    print(f"a step takes {sum(times):.0f} microseconds; from one attention to the next:")
    for offset in range(period):
        median = statistics.median(times[first + offset] for first in attentions[:-1])
        print(f"  {names[attentions[0] + offset]:12}{median:7.1f}")
    print("between steps, and the last five kernels:")
    for i in (0, *range(-5, 0)):
        print(f"  {names[i]:12}{times[i]:7.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
