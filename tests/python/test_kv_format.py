"""The FP8 KV cache."""

import numpy as np
import pytest
import torch
from engine_support import complete, engine, folder, model, sampled, text
from tiny_models import relative_error

import expertly as ex

# GQA, MLA, sliding windows with sinks, attention between recurrent layers, keys that are values, and pooled
# entries.
FAMILIES = ["qwen3_moe", "deepseek_v3", "gpt_oss", "qwen3_next", "gemma4_text", "deepseek_v4"]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_stay_near_those_of_transformers(family, device):
    tokens = text(300)
    expected = model(family=family)(torch.tensor([tokens])).logits[0].detach().numpy()
    exact, rounded = (
        ex.LLM(folder(family=family), device, kv_format=each, step_tokens=128) for each in ("bf16", "fp8")
    )
    logits = rounded.logits(tokens)
    # A token whose experts change is far off, so the median judges.
    assert np.median([relative_error(*pair) for pair in zip(logits, expected, strict=True)]) < 0.08
    assert not np.array_equal(logits, exact.logits(tokens))
    share = 0.8 if family == "deepseek_v4" else 0.6  # half of its cache is the indexer's, which stays BF16
    assert rounded.info.kv_bytes_per_token < share * exact.info.kv_bytes_per_token


@pytest.mark.parametrize("family", FAMILIES)
def test_sampled_and_scored_logprobs_have_the_same_bits(family, device):
    llm = engine(device, family=family, kv_format="fp8")
    prompts = [text(length, length) for length in (1, 70, 150)]
    for prompt, result in zip(prompts, llm.generate(prompts, sampled(70)), strict=True):
        output = result.outputs[0]
        llm.flush_cache()
        assert complete(llm, prompt, sampled(70)).logprobs == output.logprobs
        scored = llm.generate([prompt + output.token_ids], sampled(0, prompt_logprobs=0))[0]
        assert scored.prompt_logprobs[-70:] == output.logprobs


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v4"])
def test_a_refit_leaves_no_stale_scales(family, device):
    refitted, fresh = (engine(device, seed, family=family, kv_format="fp8") for seed in (0, 1))
    complete(refitted, text(100), sampled())
    refitted.refit_from(folder(1, family=family))
    np.testing.assert_array_equal(refitted.logits(text(100)), fresh.logits(text(100)))


@pytest.mark.parametrize("name", ["nvfp4", "FP16", None])
def test_another_format_is_refused(name):
    with pytest.raises(ex.Error, match="kv_format must be bf16 or fp8"):
        ex.LLM(folder(), kv_format=name)
