"""What narrows or ends an output: allowed tokens, bad words, grammars, thinking budgets and end tokens."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from engine_support import assert_idle, complete, engine, folder, sampled, text
from server_support import serving
from tiny_chats import write_chat
from tiny_models import VOCABULARY, edit_config
from tiny_tokenizers import END_OF_TURN, EOS

import expertly as ex
from expertly.text import JsonGrammar

PROMPT = text(70)
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(device):
    return engine(device)


@pytest.fixture(scope="module", params=[True, False], ids=["special markers", "plain markers"])
def thinker_folder(request, tmp_path_factory):
    copy = shutil.copytree(folder(), tmp_path_factory.mktemp("thinker") / "model")
    write_chat(copy, "hermes", markers=request.param)
    return copy


@pytest.fixture(scope="module")
def thinker(thinker_folder, device):
    return ex.LLM(thinker_folder, device, batch_invariant=True)


def ending(max_tokens=40, **changes):
    return sampled(max_tokens, ignore_eos=False, **changes)


class Says:
    def __init__(self, tokens):
        self.tokens = list(tokens)

    def mask(self):
        return np.packbits(np.arange(VOCABULARY) == self.tokens[0], bitorder="little").view(np.int32)

    def accept(self, token):
        del self.tokens[0]


def steps_beside_another(llm, prompt, params):
    """A sequence that waits for masks takes part in every second step, so it doubles this count."""
    before = llm.stats().steps
    llm.generate([PROMPT, prompt], [sampled(params.max_tokens), params])
    return llm.stats().steps - before


@pytest.mark.parametrize("seed", range(4))
def test_bad_words_are_barred_as_transformers_bars_them(seed, llm):
    random = np.random.default_rng(seed)
    words = ["".join(random.choice(list("abc"), size)) for size in (2, 2, 3, 3, 4, 5)] + ["d"]
    bias = dict.fromkeys(b"abcd ", 9.0)
    params = sampled(80, seed=seed, logit_bias=bias, bad_words=words, return_candidates=True)
    output = complete(llm, PROMPT, params)
    judge = transformers.NoBadWordsLogitsProcessor([list(word.encode()) for word in words])
    for i, kept in enumerate(output.candidates):
        history = torch.tensor([[EOS] * 5 + output.token_ids[:i]])
        assert (
            kept.tolist() == judge(history, torch.zeros(1, VOCABULARY))[0].isfinite().nonzero()[:, 0].tolist()
        )
    assert not any(word in output.text for word in words)
    assert any(word in complete(llm, PROMPT, replace(params, bad_words=None)).text for word in words[:-1])


def test_a_bad_word_is_not_begun_by_the_prompt(llm):
    assert complete(llm, "a", sampled(2, logit_bias={ord("b"): 50}, bad_words=["ab"])).text == "bb"


def test_allowed_tokens_and_bad_words_need_no_wait_for_the_host(llm):
    params = sampled(30, allowed_token_ids={97, 98, VOCABULARY - 1}, bad_words=["aa"])
    assert set(complete(llm, PROMPT, params).token_ids) <= params.allowed_token_ids
    assert steps_beside_another(llm, PROMPT, params) == 30


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[0-9]{3}-[a-c]{1,2}"}, r"[0-9]{3}-[a-c]{1,2}"),
        ({"choice": ["yes", "né", 'a "b"']}, 'yes|né|a "b"'),
        ({"grammar": 'root ::= "(" [xy] ")"'}, r"\([xy]\)"),
        ({"json_schema": {"type": "boolean"}}, r"\s*(true|false)"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_constraint_holds_and_compiles_once(constraint, pattern, llm, monkeypatch):
    compiled, compile = [], JsonGrammar.compile
    monkeypatch.setattr(JsonGrammar, "compile", lambda *args: compiled.append(args) or compile(*args))
    results = llm.generate(
        [PROMPT, "Hi"], [ending(n=6, temperature=3.0, seed=seed, **constraint) for seed in (1, 2)]
    )
    outputs = [output for result in results for output in result.outputs]
    assert all(re.fullmatch(pattern, output.text) and output.finish_reason == "stop" for output in outputs)
    assert len({output.text for output in outputs}) > 1
    assert len(compiled) == 1


@pytest.mark.parametrize(
    "bars",
    [{"min_tokens": 8}, {"logit_bias": {EOS: -np.inf}}, {"bad_words": ["7"]}, {"bad_words": ["77"]}],
    ids=str,
)
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_bars_give_way_to_a_constraint_that_leaves_nothing_else(bars, temperature, llm):
    params = ending(json_schema={"const": 77}, temperature=temperature, top_p=0.9, logprobs_mode="processed")
    output = complete(llm, PROMPT, replace(params, **bars))
    assert (json.loads(output.text), output.finish_reason) == (77, "stop")
    assert output.logprobs[-1] == 0


def test_bars_hold_while_a_constraint_leaves_a_choice(llm):
    params = ending(regex="[ab]{1,20}", logit_bias={EOS: 50, ord("a"): 20}, min_tokens=5, bad_words=["aa"])
    assert complete(llm, PROMPT, params).text == "ababa"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"allowed_token_ids": [VOCABULARY]}, f"allowed_token_ids token {VOCABULARY}"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "every one of allowed_token_ids"),
        ({"allowed_token_ids": [5, 97], "logit_bias": {5: -np.inf}, "bad_words": ["a"]}, "every one of"),
        ({"allowed_token_ids": [5], "regex": "a"}, "regex cannot be combined with allowed_token_ids"),
        ({"allowed_token_ids": [5], "thinking_token_budget": 1}, "cannot be combined"),
        ({"choice": ["a"], "grammar": 'root ::= "a"'}, "choice cannot be combined with grammar"),
        ({"bad_words": ["a" * 3000]}, "bad_words has 6001 tokens"),
        ({"regex": "("}, "regex"),
    ],
    ids=lambda value: f"{value!s:.40}",
)
def test_what_cannot_be_met_is_refused_at_once(options, cause, llm):
    with pytest.raises(ex.Error, match=cause):
        llm.generate([PROMPT] * 2, [sampled(), ending(**options)])
    assert_idle(llm)


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_a_thinking_budget_closes_the_reasoning(budget, thinker):
    params = sampled(30, logit_bias={ord("a"): 50}, thinking_token_budget=budget, skip_special_tokens=False)
    for result in (thinker.chat(HELLO, params, opening="<think>"), thinker.generate("Hi<think>", params)):
        assert re.fullmatch(f"a{{{budget}}}</think>a+", result[0].outputs[0].text)
    assert thinker.chat(HELLO, params, opening="</think>")[0].outputs[0].text == "a" * 30


def test_a_thinking_budget_waits_for_masks_only_as_it_closes(thinker):
    params = sampled(100, logit_bias={ord("a"): 50}, thinking_token_budget=50)
    assert steps_beside_another(thinker, "Hi<think>", params) < 115


def test_in_chat_stop_strings_bound_the_answer_and_not_the_reasoning(thinker):
    reply = thinker.tokenizer.encode("Restate. Question: x</think>Four. Question: y")
    params = sampled(len(reply), matcher=lambda: Says(reply), stop="Question:", skip_special_tokens=False)
    output = thinker.chat(HELLO, params, opening="<think>")[0].outputs[0]
    assert (output.text, output.stop_reason) == ("Restate. Question: x</think>Four. ", "Question:")
    assert complete(thinker, "Hi<think>", params).text == "Restate. "


def test_a_stop_string_may_be_a_special_token(llm):
    output = complete(llm, PROMPT, sampled(3, matcher=Says([97, END_OF_TURN, 98]), stop="<|end|>"))
    assert (output.text, output.stop_reason) == ("a", "<|end|>")


def test_end_tokens_are_the_union_of_their_sources(device, tmp_path):
    copy = edit_config(shutil.copytree(folder(), tmp_path / "model"), eos_token_id=5)
    (copy / "generation_config.json").write_text('{"eos_token_id": [9, 7]}')
    llm = ex.LLM(copy, device)
    assert sorted(llm.info.end_tokens) == [5, 7, 9, EOS]
    for token in llm.info.end_tokens:
        assert complete(llm, PROMPT, ending(logit_bias={token: 50})).token_ids == [token]
        assert complete(llm, PROMPT, ending(logit_bias={token: 50}, choice=["a"])).token_ids == [97, token]
        assert complete(llm, PROMPT, sampled(2, logit_bias={token: 50})).finish_reason == "length"


def test_the_tokenizers_end_token_ends_a_chat_even_if_no_config_names_one(device, tmp_path):
    copy = edit_config(shutil.copytree(folder(), tmp_path / "model"), eos_token_id=None)
    (copy / "generation_config.json").unlink()
    llm = ex.LLM(copy, device)
    (result,) = llm.chat(HELLO, ending(logit_bias={EOS: 50}))
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([EOS], "stop")
    with serving(llm) as server:
        reply = server.post("/v1/chat/completions", messages=HELLO, max_tokens=5, logit_bias={EOS: 50})
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (1, "stop")


def test_drafts_change_nothing(thinker_folder, thinker, device):
    drafting = ex.LLM(thinker_folder, device, batch_invariant=True, draft="lookup", draft_tokens=3)
    shared = {"logit_bias": {97: 13, 98: 11}, "top_p": 0.95, "logprobs": 2, "logprobs_mode": "processed"}
    options = [{"thinking_token_budget": budget} for budget in range(9, 14)]
    options += [{"bad_words": ["aaaa"]}, {"allowed_token_ids": [97, 98]}]
    params = [sampled(40, return_ranks=True, **shared, **each) for each in options]
    prompts = ["aaaaaaaa<think>"] * len(params)
    assert drafting.generate(prompts, params) == thinker.generate(prompts, params)
    assert 0 < drafting.stats().accepted_tokens < drafting.stats().drafted_tokens


def test_only_equal_salts_share_a_prefix(llm):
    prompt, salts = text(200, seed=3), [None, "a", "b", "a", None, "b"]
    outputs = [complete(llm, prompt, sampled(2, cache_salt=salt)) for salt in salts]
    assert [output.cached_tokens for output in outputs] == [0, 0, 0, 192, 192, 192]
    assert all(output == outputs[0] for output in outputs)
