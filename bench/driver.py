"""What the driver of several ranks costs for each decode step, on a model that is too small to matter.

    python bench/driver.py [--device cpu] [--ranks 2] [--attention-ranks 1]

The driver is this process, and its cost is the CPU time of all its threads. The ranks do not wait for it.
It is timed as it only takes in each step's events, and as it also makes pieces of them, as one rank must.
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
STEPS, REPEATS = 200, 5
PARAMS = ex.SamplingParams(STEPS, ignore_eos=True)


def least(work, *args):
    """Microseconds for each step."""
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        work(*args)
        times.append(time.process_time() - start)
    return min(times) / STEPS * 1e6


def take_events(core, prompts):
    for prompt in prompts:
        core.submit(prompt, PARAMS._native())
    left = STEPS * len(prompts)
    while left:
        left -= len(core.step())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--ranks", type=int, default=2, choices=(2, 4, 8))
    parser.add_argument("--attention-ranks", type=int)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        llm = ex.LLM(folder, random_weights=True, progress=False, max_sequences=256, **options)
    for batch in (1, 32, 256):
        prompts = [[token % 64] for token in range(batch)]
        bare, whole = least(take_events, llm._native, prompts), least(llm.generate, prompts, PARAMS)
        print(f"batch {batch:3}: {bare:5.1f} us a step, and {whole:5.1f} with the pieces")


if __name__ == "__main__":
    main()
