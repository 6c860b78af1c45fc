"""What the loop and the driver cost for each decode step, on a model so small that its steps hide nothing.

    python bench/driver.py [--device cpu] [--ranks 2] [--attention-ranks 1]

With several ranks, the driver is this process, and its cost is its CPU time: all its threads, and making the
pieces too. The ranks do not wait for it. With one rank, the cost is the time beyond that of the core's steps.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import expertly as ex

CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 64,
    "hidden_size": 32,
    "max_position_embeddings": 1024,
    "num_hidden_layers": 1,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 8,
}
STEPS, REPEATS = 500, 5
PARAMS = ex.SamplingParams(STEPS, ignore_eos=True)


def least(clock, work, *args):
    """Microseconds for each step."""
    times = []
    for _ in range(REPEATS):
        start = clock()
        work(*args)
        times.append(clock() - start)
    return min(times) / STEPS * 1e6


def step_the_core(core, prompts):
    for prompt in prompts:
        core.submit(prompt, PARAMS._native())
    for _ in range(STEPS):
        core.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--attention-ranks", type=int)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        llm = ex.LLM(folder, random_weights=True, progress=False, max_sequences=32, **options)
    for batch in (1, 8, 32):
        prompts = [[token] for token in range(batch)]
        if options["ranks"] > 1:
            cost = least(time.process_time, llm.generate, prompts, PARAMS)
        else:
            cost = least(time.thread_time, llm.generate, prompts, PARAMS)
            cost -= least(time.thread_time, step_the_core, llm._native, prompts)
        print(f"batch {batch:2}: {cost:5.1f} us a step")


if __name__ == "__main__":
    main()
