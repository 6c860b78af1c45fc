"""Every sampling option and result crosses between a caller and its ranks."""

import re
import shutil

import numpy as np
import pytest
import torch
from engine_support import assert_idle, complete, folder, sampled, text
from tiny_chats import write_chat
from tiny_models import edit_config
from tiny_tokenizers import EOS

import expertly as ex

pytest.importorskip("expertly._gloo")

PROMPT = text(70)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    copy = edit_config(shutil.copytree(folder(), tmp_path_factory.mktemp("ranks") / "model"), eos_token_id=5)
    (copy / "generation_config.json").unlink()
    write_chat(copy, "hermes")
    return ex.LLM(
        copy, "cpu", max_context=256, max_sequences=4, batch_invariant=True, ranks=2, attention_ranks=1
    )


def test_scores_ranks_and_candidates(llm):
    reports = {"logprobs": 30, "prompt_logprobs": 30, "max_logprobs": 30, "return_ranks": True}
    params = sampled(
        1, temperature=0.5, top_k=4, logprobs_mode="processed", return_candidates=True, **reports
    )
    (result,) = llm.generate(PROMPT, params)
    output, logits = result.outputs[0], torch.tensor(llm.logits(PROMPT)) / 0.5
    kept = logits[-1].topk(4)
    assert output.candidates[0].tolist() == sorted(kept.indices.tolist())
    assert list(output.top_logprobs[0]) == kept.indices.tolist()
    np.testing.assert_allclose([*output.top_logprobs[0].values()], kept.values.log_softmax(-1), atol=1e-4)
    assert output.ranks == [1 + kept.indices.tolist().index(output.token_ids[0])]
    assert list(result.prompt_top_logprobs[1]) == logits[0].topk(30).indices.tolist()
    assert result.prompt_ranks[1] == 1 + (logits[0] > logits[0, PROMPT[1]]).sum()


def test_masks_budgets_salts_and_end_tokens(llm):
    eager = {"logit_bias": {ord("a"): 50}, "skip_special_tokens": False}
    assert (
        complete(llm, PROMPT, sampled(4, allowed_token_ids=[97, 98], bad_words=["aa"], **eager)).text
        == "abab"
    )
    assert complete(llm, "Hi<think>", sampled(5, thinking_token_budget=3, **eager)).text == "aaa</think>a"
    assert re.fullmatch("[0-9]{2}", complete(llm, PROMPT, sampled(ignore_eos=False, regex="[0-9]{2}")).text)
    outputs = [complete(llm, PROMPT, sampled(1, cache_salt=salt)) for salt in "xyx"]
    assert [output.cached_tokens for output in outputs] == [0, 0, 64]
    assert sorted(llm.info.end_tokens) == [5, EOS]
    assert_idle(llm)
