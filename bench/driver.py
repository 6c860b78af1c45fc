"""What the driver of several ranks costs for each decode step, on a model that is too small to matter.

    python bench/driver.py [--device cpu] [--ranks 2] [--attention-ranks 1]

The driver is this process, and its cost is the CPU time of all its threads, with that of making text. The
ranks do not wait for it. A step's cost is the difference between a long run and a short one; what is left
is each request's.
"""

import argparse
import gc
import statistics
import time
from collections import deque

import synthetic

import expertly as ex

CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 4096,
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
SHORT, LONG = 8, 264


def cpu_seconds(read, batch, tokens, logprobs=None):
    prompts = [[token] for token in range(batch)]
    params = ex.SamplingParams(tokens, temperature=1.0, ignore_eos=True, logprobs=logprobs)
    gc.collect()
    start = time.process_time()
    _results = read(prompts, params)  # freeing them is the caller's cost
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--ranks", type=int, default=2, choices=(2, 4, 8))
    parser.add_argument("--attention-ranks", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    options = vars(parser.parse_args())
    repeats = range(options.pop("repeats"))
    llm = synthetic.engine(CONFIG, max_sequences=256, **options)
    llm.tokenizer._joined_bytes(range(CONFIG["vocab_size"]))  # which spells each token, once for good
    list(map(llm.tokenizer._spelling, range(CONFIG["vocab_size"])))
    readers = {
        "generate": (llm.generate, None),
        "with logprobs": (llm.generate, 0),
        "stream": (lambda *args: deque(llm.stream(*args), 0), None),
    }
    for batch in (256, 32, 1):
        for name, (read, logprobs) in readers.items():
            short, long = (
                statistics.median(cpu_seconds(read, batch, tokens, logprobs) for _ in repeats)
                for tokens in (SHORT, LONG)
            )
            step = (long - short) / (LONG - SHORT)
            request = (short - SHORT * step) / batch
            print(
                f"{name:<13} batch {batch:3}: {step * 1e6:6.1f} us a step, and {request * 1e6:4.0f} a request"
            )


if __name__ == "__main__":
    main()
