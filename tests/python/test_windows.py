"""Sliding layers free the pages behind their window."""

import numpy as np
import pytest
import torch
from engine_support import assert_idle, complete, sampled, text
from tiny_models import relative_error, save, tiny_model

import expertly as ex
from expertly.bench.presets import PRESETS, config_folder


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    model = tiny_model("mixtral", sliding_window=40)
    return model, save(model, tmp_path_factory.mktemp("sliding"))


def test_the_context_may_exceed_a_cache_whose_layers_all_slide(sliding, device):
    model, folder = sliding
    llm = ex.LLM(folder, device, cache_tokens=128, max_context=512)
    tokens = text(500)
    assert relative_error(llm.logits(tokens), model(torch.tensor([tokens])).logits[0]) < 0.05
    with pytest.raises(ex.Error, match="max_context is 512, which is more than cache_tokens"):
        ex.LLM(folder, device, cache_tokens=64, max_context=512)


def test_penalties_and_experts_outlast_the_pages(sliding, device):
    params = sampled(200, frequency_penalty=1.5, repetition_penalty=1.3, return_experts=True)
    prompts = [text(150, seed) for seed in range(3)]
    roomy = ex.LLM(sliding[1], device, batch_invariant=True)
    tight = ex.LLM(sliding[1], device, batch_invariant=True, cache_tokens=320)
    for prompt, result in zip(prompts, tight.generate(prompts, params), strict=True):
        expected, actual = complete(roomy, prompt, params), result.outputs[0]
        assert (actual.token_ids, actual.logprobs) == (expected.token_ids, expected.logprobs)
        np.testing.assert_array_equal(actual.experts, expected.experts)
    assert_idle(tight)


def test_half_the_layers_sliding_nearly_doubles_the_tokens_that_fit(device):
    """gpt-oss-20b's layers and window, with the rest made small."""
    small = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_local_experts": 4}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "quantization_config": None}
    with config_folder(PRESETS["gpt-oss-20b"] | small | heads) as folder:
        llm = ex.LLM(folder, device, cache_tokens=17_000, random_weights=True)
    assert llm.max_context >= 32_768
    assert llm.cache_bytes < 1.05 * 17_000 * llm.info.kv_bytes_per_token
