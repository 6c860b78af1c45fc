"""What the tests of sampling options, rollouts and the asyncio front share."""

import functools
import tempfile
from pathlib import Path

import numpy as np
from tiny_models import save, tiny_model
from tiny_tokenizers import EOS, write_byte_tokenizer

import expertly as ex

_TEMPORARY = tempfile.TemporaryDirectory()


@functools.cache
def model(seed=0, family="qwen3_moe"):
    return tiny_model(family, seed, eos_token_id=EOS)


@functools.cache
def folder(seed=0, family="qwen3_moe"):
    """That model's checkpoint, with a tokenizer."""
    return write_byte_tokenizer(save(model(seed, family), Path(_TEMPORARY.name) / f"{family}-{seed}"))


def engine(device, seed=0, family="qwen3_moe", **options):
    return ex.LLM(folder(seed, family), device, batch_invariant=True, **options)


def text(length, seed=0):
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def sampled(max_tokens=12, **changes):
    defaults = {"temperature": 1.0, "seed": 5, "logprobs": 0, "ignore_eos": True}
    return ex.SamplingParams(max_tokens, **(defaults | changes))


def complete(llm, prompt, params):
    return llm.generate([prompt], params)[0].outputs[0]


def assert_idle(llm):
    stats = llm.stats()
    assert (stats.running, stats.waiting, stats.free_pages + stats.cached_pages) == (0, 0, stats.pages)
