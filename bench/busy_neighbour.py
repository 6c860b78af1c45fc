"""CPU decoding on two cores, idle and beside one busy process: python bench/busy_neighbour.py [MODEL]

Without MODEL it takes the shape of ibm-granite/granite-3.1-1b-a400m-instruct, with random weights.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import expertly as ex
from expertly.bench.presets import config_folder

GRANITE = {
    "model_type": "granitemoe",
    "vocab_size": 49155,
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "max_position_embeddings": 4096,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "intermediate_size": 512,
    "tie_word_embeddings": True,
}
ROUNDS, TOKENS = 5, 32


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def tokens_a_second(llm: ex.LLM) -> float:
    pieces = llm.stream([[1, 2, 3]], ex.SamplingParams(1 + TOKENS, ignore_eos=True))
    times = [time.perf_counter() for _ in pieces]
    return TOKENS / (times[-1] - times[0])


def main(model: str | None = None) -> None:
    # Before Expertly counts its cores. The busy process inherits the same two.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with config_folder(GRANITE) as folder:
        llm = ex.LLM(model or folder, "cpu", max_context=256, random_weights=model is None)
    tokens_a_second(llm)
    idle, busy = [], []
    for _ in range(ROUNDS):
        idle.append(tokens_a_second(llm))
        with busy_process():
            busy.append(tokens_a_second(llm))
    alone, beside = statistics.median(idle), statistics.median(busy)
    print(f"idle {alone:.1f} tokens/s; beside a busy process {beside:.1f} ({beside / alone:.0%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
