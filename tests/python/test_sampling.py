"""Penalties, biases, masks, several choices and prompt log-probabilities."""

import json

import numpy as np
import pytest
import torch
import transformers
from engine_support import assert_idle, complete, engine, model, sampled, text
from tiny_models import VOCABULARY, relative_error, tiny_config
from tiny_tokenizers import EOS

import expertly as ex

PROMPT = text(70)


@pytest.fixture(scope="module")
def llm(device):
    return engine(device)


class Only:
    """Allows the tokens of each list in turn."""

    def __init__(self, *turns):
        self.turns = list(turns)

    def mask(self):
        allowed = np.isin(np.arange(VOCABULARY), self.turns[0])
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def accept(self, token):
        assert token in self.turns.pop(0)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.5},
        {"presence_penalty": 1.0},
        {"frequency_penalty": -0.3},
        {"logit_bias": {7: 2.0, 100: -1.0}},
        {"logit_bias": {EOS: 100.0}, "min_tokens": 9, "ignore_eos": False},
        {"logit_bias": {7: 4}, "repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.2},
    ],
    ids="-".join,
)
def test_adjusted_tokens_are_those_of_transformers_and_logprobs_stay_the_models(options, llm):
    params = sampled(70, temperature=0, logprobs=2, **options)
    plain, result = llm.generate([PROMPT] * 2, [sampled(70, temperature=0), params])
    output = result.outputs[0]
    assert plain.outputs[0] == complete(llm, PROMPT, sampled(70, temperature=0))
    assert plain.outputs[0].token_ids != output.token_ids

    biases = [[[token], float(bias)] for token, bias in (params.logit_bias or {1: 0}).items()]
    processors = [
        transformers.SequenceBiasLogitsProcessor(biases),
        transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
        transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), params.min_tokens, EOS),
    ]
    logits = torch.tensor(llm.logits(PROMPT + output.token_ids))[len(PROMPT) - 1 :]
    for i, token in enumerate(output.token_ids):
        scores = logits[i : i + 1]
        for processor in processors:
            scores = processor(torch.tensor([PROMPT + output.token_ids[:i]]), scores)
        # transformers lacks these two; this is the formula in OpenAI's reference.
        counts = torch.bincount(torch.tensor(output.token_ids[:i], dtype=torch.long), minlength=VOCABULARY)
        scores = scores - counts * params.frequency_penalty - (counts > 0) * params.presence_penalty
        assert token == scores.argmax()
        assert output.logprobs[i] == pytest.approx(logits[i].log_softmax(-1)[token].item(), abs=1e-4)
        assert list(output.top_logprobs[i]) == logits[i].topk(2).indices.tolist()


def test_min_p_keeps_the_tokens_that_transformers_does(llm):
    scores = transformers.MinPLogitsWarper(0.2)(None, torch.tensor(llm.logits([1])) / 0.7)
    (result,) = llm.generate([1], sampled(1, temperature=0.7, min_p=0.2, n=400))
    drawn = {output.token_ids[0] for output in result.outputs}
    assert drawn == set(scores[0].isfinite().nonzero()[:, 0].tolist())


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_prompt_logprobs_are_those_of_transformers(family, device):
    llm, prompt = engine(device, family=family, step_tokens=300), text(400)
    llm.generate(prompt, sampled(1))
    (result,) = llm.generate(prompt, sampled(2, prompt_logprobs=3))
    assert result.outputs[0].cached_tokens == 0
    assert result.prompt_logprobs[0] is result.prompt_top_logprobs[0] is None
    theirs = model(0, family)(torch.tensor([prompt])).logits[0].log_softmax(-1)
    assert relative_error(result.prompt_logprobs[1:], theirs[range(399), prompt[1:]]) < 0.02
    best = torch.tensor(llm.logits(prompt)[:-1]).log_softmax(-1).topk(3)
    assert [list(top) for top in result.prompt_top_logprobs[1:]] == best.indices.tolist()
    np.testing.assert_allclose(
        [[*top.values()] for top in result.prompt_top_logprobs[1:]], best.values, atol=1e-4
    )

    (tail,) = llm.generate(prompt, sampled(2, prompt_logprobs=0, prompt_logprobs_start=192))
    assert tail.prompt_logprobs == [None] * 192 + result.prompt_logprobs[192:]
    assert tail.outputs[0].cached_tokens == 128
    assert llm.generate([1], sampled(1, prompt_logprobs=0))[0].prompt_logprobs == [None]


def test_choices_differ_repeat_and_share_their_prompt(llm):
    prompt, params = text(130, seed=1), sampled(n=3, prompt_logprobs=0)
    (result,) = llm.generate(prompt, params)
    assert len({tuple(output.token_ids) for output in result.outputs}) == 3
    assert [output.cached_tokens for output in result.outputs] == [0, 128, 128]
    assert result.outputs[0] == complete(llm, prompt, sampled())
    pieces = list(llm.stream(prompt, params))
    for choice, output in enumerate(result.outputs):
        own = [(piece.token_id, piece.logprob) for piece in pieces if piece.choice == choice]
        assert own == list(zip(output.token_ids, output.logprobs, strict=True))


def test_a_matcher_steers_its_request_alone(llm):
    turns = [[3, 40], [VOCABULARY - 1], [31, 32, 63]]
    params = [sampled(), sampled(3, n=2, matcher=lambda: Only(*turns)), sampled(3, matcher=Only(*turns))]
    free, *steered = llm.generate([PROMPT] * 3, params)
    assert free.outputs[0] == complete(llm, PROMPT, sampled())
    for output in steered[0].outputs + steered[1].outputs:
        assert all(token in turn for token, turn in zip(output.token_ids, turns, strict=True))
    with pytest.raises(ex.Error, match="one matcher"):
        llm.generate(PROMPT, sampled(n=2, matcher=Only([1])))


@pytest.mark.parametrize(("turns", "cause"), [([[3], []], "no token has"), ([[3]], "the matcher failed")])
def test_a_matcher_that_fails_ends_its_request_alone(turns, cause, llm):
    with pytest.warns(RuntimeWarning, match=cause):
        free, failed = llm.generate([PROMPT] * 2, [sampled(), sampled(matcher=Only(*turns))])
    assert (failed.outputs[0].token_ids, failed.outputs[0].finish_reason) == ([3], "error")
    assert free.outputs[0] == complete(llm, PROMPT, sampled())
    assert_idle(llm)


def test_a_json_schema_is_enforced(llm):
    pytest.importorskip("llguidance")
    properties = {"ok": {"type": "boolean"}, "size": {"enum": ["S", "XL"]}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    for output in llm.generate("Hi", sampled(200, ignore_eos=False, n=4, json_schema=schema))[0].outputs:
        assert output.finish_reason == "stop"
        assert json.loads(output.text) in [
            {"ok": ok, "size": size} for ok in (True, False) for size in ("S", "XL")
        ]
    with pytest.raises(ex.Error, match="schema"):
        llm.generate("Hi", ex.SamplingParams(json_schema={"type": "nonsense"}))


def test_a_biased_token_must_be_in_the_vocabulary(llm):
    with pytest.raises(ex.Error, match=f"logit_bias token {VOCABULARY}"):
        llm.generate([PROMPT] * 2, [sampled(), sampled(logit_bias={VOCABULARY: 1.0})])
    assert_idle(llm)


def test_a_large_vocabulary_and_context_need_little_scratch(device, tmp_path):
    sizes = {"vocab_size": 201088, "hidden_size": 32, "max_position_embeddings": 131072}
    tiny_config("qwen3_moe", **sizes).save_pretrained(tmp_path)
    gpu_defaults = {"max_sequences": 1024, "step_tokens": 8192}
    llm = ex.LLM(tmp_path, device, random_weights=True, cache_tokens=131072, **gpu_defaults)
    assert llm.scratch_bytes < 2**29
    (result,) = llm.generate(text(260), sampled(2, top_p=0.9, prompt_logprobs=0, presence_penalty=1.0))
    assert np.isfinite(result.prompt_logprobs[1:]).all()
