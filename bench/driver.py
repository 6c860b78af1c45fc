"""What the driver of several ranks costs for each decode step, on a model that is too small to matter.

    python bench/driver.py [--device cpu] [--ranks 2] [--attention-ranks 1]

The driver is this process, and its cost is the CPU time of all its threads, with that of making text. The
ranks do not wait for it. A step's cost is the difference between a long run and a short one; what is left
is each request's. The share of the caller's thread is what taking the pieces costs, with asyncio's own work.
"""

import argparse
import asyncio
import gc
import time
from collections import deque
from functools import partial

import numpy as np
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


def read_async(llm, prompts, params, task_each):
    """A task for each prompt is how the server reads."""

    async def read(front, own):
        stream = await front.submit(own, params)
        while await stream.take():
            pass
        streams.append(stream)

    async def read_all():
        async with ex.AsyncLLM(llm) as front:
            await asyncio.gather(*(read(front, own) for own in (prompts if task_each else [prompts])))

    streams = []
    asyncio.run(read_all())
    return streams


def cpu_seconds(read, batch, tokens, logprobs=None):
    """Of the whole process, and of this thread."""
    prompts = [[token] for token in range(batch)]
    params = ex.SamplingParams(tokens, temperature=1.0, ignore_eos=True, logprobs=logprobs)
    gc.collect()
    start = time.process_time(), time.thread_time()
    _results = read(prompts, params)  # freeing them is the caller's cost
    return np.subtract((time.process_time(), time.thread_time()), start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--ranks", type=int, default=2, choices=(2, 4, 8))
    parser.add_argument("--attention-ranks", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batches", type=int, nargs="+", default=(256, 32, 1))
    options = vars(parser.parse_args())
    repeats, batches = range(options.pop("repeats")), options.pop("batches")
    llm = synthetic.engine(CONFIG, max_sequences=256, **options)
    for token in range(CONFIG["vocab_size"]):  # each is spelt once for good
        llm.tokenizer._joined_bytes([token])
        llm.tokenizer._spelling(token)
    readers = {
        "generate": (llm.generate, None),
        "with logprobs": (llm.generate, 0),
        "stream": (lambda *args: deque(llm.stream(*args), 0), None),
        "AsyncLLM": (partial(read_async, llm, task_each=False), None),
        "a task each": (partial(read_async, llm, task_each=True), None),
    }
    for batch in batches:
        for name, (read, logprobs) in readers.items():
            short, long = (
                np.median([cpu_seconds(read, batch, tokens, logprobs) for _ in repeats], axis=0) * 1e6
                for tokens in (SHORT, LONG)
            )
            step, callers = (long - short) / (LONG - SHORT)
            request = (short[0] - SHORT * step) / batch
            print(
                f"{name:<13} batch {batch:3}: {step:6.1f} us a step ({callers:5.1f} on the caller's thread), "
                f"and {request:4.0f} a request"
            )


if __name__ == "__main__":
    main()
