"""A prompt of 128,000 tokens, with its log-probabilities, in bounded memory. `-s` prints the figures."""

import gc
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import expertly as ex
from expertly import _core
from expertly.bench.meters import MemoryMeter
from expertly.bench.presets import PRESETS, config_folder
from expertly.report import human_bytes

TOKENS = 128_000


def score_long_prompt(config, device):
    """Returns the engine and the seconds that it took."""
    with config_folder(config) as folder:
        llm = ex.LLM(folder, device, random_weights=True)
    prompt = np.random.default_rng(0).integers(config["vocab_size"], size=TOKENS)
    start = time.perf_counter()
    (result,) = llm.generate([prompt], ex.SamplingParams(max_tokens=2, ignore_eos=True, prompt_logprobs=0))
    seconds = time.perf_counter() - start
    assert result.outputs[0].finish_reason == "length"
    first, *scores = result.prompt_logprobs
    assert first is None and len(scores) == TOKENS - 1 and np.isfinite(scores).all()
    return llm, seconds


def memory_beyond_weights_and_cache(free_before):
    """In a process that has yet to use the GPU."""
    context = free_before - _core.free_memory("cuda")
    with MemoryMeter("cuda", interval=0.02) as meter:
        llm, seconds = score_long_prompt(PRESETS["deepseek-v2-lite"], "cuda")
    rest = meter.peak - llm.info.weight_bytes - llm.cache_bytes - llm.scratch_bytes
    return {
        "CUDA context": context,
        "scratch": llm.scratch_bytes,
        "kernels, graphs and the rest": rest,
    }, seconds


@pytest.mark.gpu
@pytest.mark.large  # and alone on the GPU, because the driver counts every process
def test_deepseek_v2_lite_needs_at_most_2_gib_beyond_weights_and_cache():
    gc.collect()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        parts, seconds = fresh.submit(memory_beyond_weights_and_cache, _core.free_memory("cuda")).result()
    total = sum(parts.values())
    each = ", ".join(f"{name} {human_bytes(size)}" for name, size in parts.items())
    print(f"\n{TOKENS:,} tokens in {seconds:.1f} s; {human_bytes(total)} beyond weights and cache: {each}")
    assert min(parts.values()) >= 0, "another process gave memory back meanwhile"
    assert total <= 2 << 30


def test_a_tiny_model_scores_a_long_prompt(device):
    """Its window keeps attention linear, so what is left is the engine's own bookkeeping."""
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_local_experts": 4}
    attention = {"num_attention_heads": 1, "num_key_value_heads": 1, "layer_types": ["sliding_attention"]}
    llm, _ = score_long_prompt(PRESETS["gpt-oss-20b"] | sizes | attention | {"num_hidden_layers": 1}, device)
    assert llm.stats().prompt_tokens == TOKENS
