"""The modes of log-probabilities, ranks and kept candidates, judged by transformers' logits processors."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from engine_support import assert_idle, complete, sampled, text
from tiny_models import save, tiny_model

import expertly as ex

VOCABULARY = 2500  # three of the sampler's slices, the last one short
PROMPT = text(9)


@pytest.fixture(scope="module")
def llm(device, tmp_path_factory):
    folder = save(tiny_model("qwen3_moe", vocab_size=VOCABULARY), tmp_path_factory.mktemp("wide"))
    return ex.LLM(folder, device, batch_invariant=True)


def random_params(seed):
    pick = random.Random(seed).choice
    return sampled(
        6,
        seed=seed,
        temperature=pick([0, 0.3, 0.7, 1.0, 2.5]),
        top_k=pick([0, 0, 1, 12, 1500]),
        top_p=pick([1.0, 0.95, 0.6, 0.05]),
        min_p=pick([0, 0, 0.02]),
        repetition_penalty=pick([1.0, 1.3]),
        logit_bias=pick([None, {7: 4.0, 2499: 3.0, 1024: -np.inf}]),
        allowed_token_ids=pick([None, None, range(3, VOCABULARY, 7), [2499, 5, 1024]]),
        logprobs=5,
        return_ranks=True,
        return_candidates=True,
    )


def stages(params, history, logits):
    """The scores in each mode, as transformers makes them."""
    tempering = [transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)]
    if params.logit_bias:
        biases = [[[token], bias] for token, bias in params.logit_bias.items()]
        tempering.insert(0, transformers.SequenceBiasLogitsProcessor(biases))
    if params.allowed_token_ids:
        allowed = list(params.allowed_token_ids)
        tempering.append(transformers.PrefixConstrainedLogitsProcessor(lambda *_: allowed, 1))
    truncation = []
    if params.temperature:
        tempering.append(transformers.TemperatureLogitsWarper(params.temperature))
        truncation += [transformers.TopKLogitsWarper(params.top_k or VOCABULARY)]
        truncation += [transformers.TopPLogitsWarper(params.top_p)] if params.top_p < 1 else []
        truncation += [transformers.MinPLogitsWarper(params.min_p)] if params.min_p else []
    ids, raw = torch.tensor([history]), torch.tensor(logits[None]).double()
    tempered = transformers.LogitsProcessorList(tempering)(ids, raw)
    processed = transformers.LogitsProcessorList(truncation)(ids, tempered)
    return {"raw": raw[0], "tempered": tempered[0], "processed": processed[0]}


@pytest.mark.parametrize("seed", range(30))
def test_each_mode_is_that_of_transformers_and_none_changes_the_tokens(seed, llm):
    params, modes = random_params(seed), ("raw", "tempered", "processed")
    plain = replace(params, logprobs=None, return_ranks=False, return_candidates=False)
    results = llm.generate([PROMPT] * 4, [plain, *(replace(params, logprobs_mode=mode) for mode in modes)])
    tokens = results[0].outputs[0].token_ids
    logits = llm.logits(PROMPT + tokens)[len(PROMPT) - 1 :]
    for mode, result in zip(modes, results[1:], strict=True):
        output = result.outputs[0]
        assert output.token_ids == tokens
        for i, token in enumerate(tokens):
            scores = stages(params, PROMPT + tokens[:i], logits[i])
            expected = scores[mode].log_softmax(-1)
            order = expected.argsort(descending=True, stable=True).tolist()
            top = {each: expected[each].item() for each in order[:5] if expected[each].isfinite()}
            kept = scores["processed"].isfinite().nonzero()[:, 0].tolist() if params.temperature else [token]
            assert output.logprobs[i] == pytest.approx(expected[token].item(), abs=1e-4)
            assert list(output.top_logprobs[i]) == list(top)
            assert output.top_logprobs[i] == pytest.approx(top, abs=1e-4)
            assert output.ranks[i] == order.index(token) + 1
            assert output.candidates[i].tolist() == kept


@pytest.mark.parametrize("mode", ["tempered", "processed_logprobs"])
def test_a_prompt_scored_at_the_temperature_has_the_bits_of_the_rollout(mode, llm):
    params = sampled(70, temperature=0.7, logprobs_mode=mode, logprobs=3, return_ranks=True)
    output = complete(llm, PROMPT, params)
    (scored,) = llm.generate(PROMPT + output.token_ids, replace(params, max_tokens=0, prompt_logprobs=3))
    assert scored.prompt_logprobs[len(PROMPT) :] == output.logprobs
    assert scored.prompt_top_logprobs[len(PROMPT) :] == output.top_logprobs
    assert scored.prompt_ranks[len(PROMPT) :] == output.ranks
    assert scored.prompt_ranks[0] is None
    assert max(output.ranks) > 3


def test_truncation_and_masks_leave_a_prompts_scores_alone(llm):
    params = sampled(1, temperature=0.7, logprobs_mode="processed", prompt_logprobs=0)
    narrowed = replace(params, top_k=1, allowed_token_ids=[1], repetition_penalty=2.0)
    wide, narrow = llm.generate([PROMPT] * 2, [params, narrowed])
    expected = (torch.tensor(llm.logits(PROMPT)) / 0.7).log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert narrow.prompt_logprobs == wide.prompt_logprobs
    np.testing.assert_allclose(wide.prompt_logprobs[1:], expected, atol=1e-4)


@pytest.mark.parametrize("temperature", [1e-38, 1e30])
def test_extreme_temperatures_give_finite_scores(temperature, llm):
    params = sampled(3, temperature=temperature, top_p=0.5, logprobs_mode="processed", prompt_logprobs=2)
    (result,) = llm.generate(PROMPT, params)
    assert result.outputs[0].finish_reason == "length"
    assert np.isfinite(result.prompt_logprobs[1:] + result.outputs[0].logprobs).all()


def test_the_cap_on_logprobs_can_be_raised(llm):
    prompt, params = text(300), sampled(2, logprobs=1024, prompt_logprobs=100, max_logprobs=-1)
    small, large = llm.generate([PROMPT, prompt], [sampled(2, logprobs=1), params])
    order = np.argsort(-llm.logits(prompt), kind="stable")
    assert [list(top) for top in large.prompt_top_logprobs[1:]] == order[:-1, :100].tolist()
    assert list(large.outputs[0].top_logprobs[0]) == order[-1, :1024].tolist()
    assert small.outputs[0] == complete(llm, PROMPT, sampled(2, logprobs=1))
    with pytest.raises(ex.Error, match=r"logprobs is 101.*max_logprobs \(100\)"):
        sampled(logprobs=101, max_logprobs=100)


def test_pieces_carry_ranks_and_candidates(llm):
    params = sampled(top_p=0.8, return_ranks=True, return_candidates=True)
    output, pieces = complete(llm, PROMPT, params), list(llm.stream(PROMPT, params))
    assert [piece.rank for piece in pieces] == output.ranks
    assert [piece.candidates.tolist() for piece in pieces] == [ids.tolist() for ids in output.candidates]
    assert output.candidates[0].dtype == np.int32


def test_too_many_candidates_end_their_completion_alone(llm, monkeypatch):
    monkeypatch.setattr("expertly.request.MAX_CANDIDATES", 3 * VOCABULARY)
    params = [sampled(return_candidates=True, return_experts=True, top_k=k) for k in (0, 9)]
    with pytest.warns(RuntimeWarning, match="lower top_k or top_p"):
        failed, fine = (result.outputs[0] for result in llm.generate([PROMPT] * 2, params))
    assert (len(failed.candidates), len(failed.token_ids), len(failed.experts)) == (3, 3, len(PROMPT) + 2)
    assert [len(ids) for ids in fine.candidates] == [9] * 12
    assert_idle(llm)
