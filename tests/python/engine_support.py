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


def bits(completion):
    experts = None if completion.experts is None else completion.experts.tolist()
    return completion.token_ids, completion.logprobs, experts


def alone(llm, prompt, params):
    llm.flush_cache()
    return bits(complete(llm, prompt, params))


def assert_bits_survive_preemption(cramped, roomy, start, lengths):
    """The prompts begin with so much of `start`. `cramped` must share their pages, and run out of them."""
    prompts = [start[:length] + text(1, length) for length in lengths]
    params = [sampled(80, seed=i, return_experts=True) for i in range(len(prompts))]
    outputs = [result.outputs[0] for result in cramped.generate(prompts, params)]
    assert cramped.stats().preemptions > 0 and cramped.stats().cached_tokens > 0
    assert_idle(cramped)
    for prompt, each, completion in zip(prompts, params, outputs, strict=True):
        assert bits(completion) == alone(roomy, prompt, each)
        (scored,) = roomy.generate(prompt + completion.token_ids, sampled(0, prompt_logprobs=0))
        assert completion.logprobs == scored.prompt_logprobs[len(prompt) :]


def assert_idle(llm):
    stats = llm.stats()
    assert (stats.running, stats.waiting, stats.free_pages + stats.cached_pages) == (0, 0, stats.pages)
