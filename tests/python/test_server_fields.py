"""The fields that vLLM's and SGLang's clients send, and the operator's settings."""

import base64
import json
import re
import warnings

import numpy as np
import pytest
from engine_support import complete, engine, sampled, text
from hypothesis import given, settings
from hypothesis import strategies as st
from server_chats import call, replying, serving_chat
from server_support import ASK, NAME, saying, serving
from tiny_chats import tool
from tiny_tokenizers import TURN, write_sentencepiece_tokenizer

from expertly.server.offsets import locate
from expertly.text import load_tokenizer

COMPLETE, CHAT, RESPONSES, MESSAGES = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
)
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
BODIES = {
    COMPLETE: {"prompt": "a", "max_tokens": 40},
    CHAT: {"messages": ASK, "max_tokens": 40, **NO_THINKING},
    RESPONSES: {"input": "Hi", "max_output_tokens": 40, **NO_THINKING},
    MESSAGES: {"messages": ASK, "max_tokens": 40, **NO_THINKING},
}
every_route = pytest.mark.parametrize("path", BODIES)


@pytest.fixture(scope="module")
def server(device):
    with serving_chat(device, aliases=["second"], max_logprobs=100) as client:
        yield client


def answer(server, path, **fields):
    match server.post(path, **BODIES[path] | {"seed": 1} | fields):
        case {"choices": [{"text": said} | {"message": {"content": said}}]}:
            return said
        case {"output": [{"content": [{"text": said}]}]} | {"content": [{"text": said}]}:
            return said
        case other:
            raise AssertionError(other)


@every_route
@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json", {"enum": [[1], True]}, r"\[\s*1\s*\]|true"),
        ("json", '{"type": "boolean"}', "true|false"),
        ("regex", "[x-z]{3}!", "[x-z]{3}!"),
        ("choice", ["north", "south"], "north|south"),
        ("grammar", 'root ::= "a" ("b" | "c")', "a[bc]"),
    ],
)
def test_structured_outputs_and_their_older_names(server, path, kind, value, pattern):
    said = answer(server, path, structured_outputs={kind: value})
    assert re.fullmatch(pattern, said.strip())
    assert answer(server, path, **{f"guided_{kind}": value}) == said


@every_route
def test_allowed_tokens_and_bad_words(server, path):
    assert set(answer(server, path, allowed_token_ids=[*b"xy"])) == {"x", "y"}
    assert "xx" in answer(server, path, logit_bias={"120": 50, "121": 40})
    said = answer(server, path, logit_bias={"120": 50, "121": 40}, bad_words=["xx"])
    assert ("xx" in said, "xy" in said) == (False, True)


def test_a_salt_separates_prefixes(server, device):
    def cached(server, **salt):
        usage = server.post(COMPLETE, prompt=text(70, 7), max_tokens=1, **salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}] * 2
    assert [cached(server, **salt) for salt in salts] == [0, 0, 0, 64, 64, 64]
    with serving(engine(device), prefix_caching=False) as uncached:
        assert [cached(uncached), cached(uncached)] == [0, 0]


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, slice(-5, None)),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, slice(5)),
        ({"truncate_prompt_tokens": -1}, slice(-2046, None)),
    ],
)
def test_truncation(server, fields, kept):
    long = "".join(map(str, range(1000)))
    fields |= {"max_tokens": 2, "return_token_ids": True}
    assert (
        server.post(COMPLETE, prompt=long, **fields)["choices"][0]["prompt_token_ids"]
        == [*long.encode()][kept]
    )
    messages = [{"role": "user", "content": long}]
    whole = server.post("/tokenize", messages=messages)["tokens"]
    assert server.post(CHAT, messages=messages, **fields)["prompt_token_ids"] == whole[kept]


@pytest.mark.parametrize("length", [2048, 3000, 1 << 20])
def test_an_overflow_has_its_code(server, length):
    long = "a" * length
    bodies = [(COMPLETE, {"prompt": prompt}) for prompt in (long, [1] * length, ["a", long])]
    bodies += [(CHAT, {"messages": [{"role": "user", "content": long}]}), (RESPONSES, {"input": long})]
    for path, body in bodies:
        status, reply = server.ask(path, body | {"stream": True})
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def test_a_large_body_that_fits_is_not_taken_for_an_overflow(server):
    lookalike = json.dumps({"prompt": [1] * 3000, "a": [{"role": "user"}] * 3000}) + " " * (1 << 20)
    reply = server.post(COMPLETE, prompt=[[1] * 2048] * 2, max_tokens=0, user=lookalike)
    assert reply["usage"]["prompt_tokens"] == 4096
    assert server.post(COMPLETE, prompt=[1] * (1 << 19), truncate_prompt_tokens=9, max_tokens=0)["choices"]


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"enable_thinking": False}, "<think></think>"),
        ({"thinking": {"type": "disabled"}}, "<think></think>"),
        ({"reasoning": {"enabled": False}}, "<think></think>"),
        ({"reasoning_effort": "none"}, "<think></think>"),
        ({"reasoning_effort": "high"}, "[assistant]"),
        ({"messages": [*ASK, {"role": "assistant", "content": "So"}], "continue_final_message": True}, "]So"),
    ],
)
def test_the_end_of_the_prompt(server, fields, ending):
    with replying(server, "") as prompts:
        server.post(CHAT, **{"messages": ASK} | fields)
    assert prompts[0].endswith(ending)


def test_a_request_overrides_the_servers_template_variables(device):
    own = [{}, {"chat_template_kwargs": {"enable_thinking": True}}, {"reasoning_effort": "high"}]
    with (
        serving_chat(device, template_defaults={"enable_thinking": False}) as server,
        replying(server, "", "", "") as prompts,
    ):
        for fields in own:
            server.post(CHAT, messages=ASK, **fields)
    assert [prompt.endswith("<think></think>") for prompt in prompts] == [True, False, False]


def test_a_choice_of_no_tool_keeps_them_in_the_prompt(server):
    with replying(server, "", "") as prompts:
        for choice in ("auto", "none"):
            server.post(CHAT, messages=ASK, tools=[tool("add")], tool_choice=choice)
    assert prompts[0] == prompts[1]
    assert '"add"' in prompts[0]


def test_reasoning_can_be_bounded_and_left_out(server):
    fields = {"logit_bias": {"97": 100}, "chat_template_kwargs": {"opening": "<think>"}, "max_tokens": 9}
    fields |= {"messages": ASK, "thinking_token_budget": 3}
    shown, hidden = (server.post(CHAT, **fields, include_reasoning=each) for each in (True, False))
    message = shown["choices"][0]["message"]
    assert (message["reasoning"], set(message["content"])) == ("aaa", {"a"})
    assert hidden["choices"][0]["message"] == {"role": "assistant", "content": message["content"]}


@pytest.mark.parametrize("reply", [call("take note", a=1), call("add", a="b" * 9).replace('b"', "b")])
def test_the_servers_own_message_is_good_history(server, reply):
    for length in range(1, len(reply), 5):
        with replying(server, reply, ""):
            (choice,) = server.post(CHAT, messages=ASK, tools=[tool("add")], max_tokens=length)["choices"]
            server.post(CHAT, messages=[*ASK, choice["message"], *ASK], tools=[tool("add")])
        if choice["finish_reason"] == "tool_calls":
            json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])


def test_neutral_values_and_hints_change_nothing(server):
    router = {"no_stop_trim": False, "return_hidden_states": False}
    chat = {"separate_reasoning": True, "stream_reasoning": True, "verbosity": "low", "documents": []}
    neutral = {"bad_words": [], "structured_outputs": {}, "usage": {"include": True}, "model": "second"}
    for path, fields in ((COMPLETE, router | neutral), (CHAT, router | neutral | chat)):
        assert answer(server, path, **fields) == answer(server, path)
    assert [card.id for card in server.openai.models.list()] == [NAME, "second"]


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (CHAT, {"guided_regex": "a", "structured_outputs": {"choice": ["a"]}}, "one constraint"),
        (COMPLETE, {"guided_regex": "a", "response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"structured_outputs": {"whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
        (CHAT, {"documents": [{"text": "a"}]}, "not read by this model's chat template"),
        (CHAT, {"separate_reasoning": False}, "separate_reasoning is False"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "cannot be combined"),
        (COMPLETE, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens is 0"),
        (COMPLETE, {"prompt_logprobs": 101}, "--max-logprobs"),
        (COMPLETE, {"bad_words": [1]}, "bad_words[0] is 1, and must be a string"),
    ],
    ids=lambda value: f"{value!s:.30}",
)
def test_what_is_refused(server, path, fields, message):
    assert message in server.refusal(path, **BODIES[path] | fields)


@pytest.mark.parametrize("top", [0, 100])
def test_every_prompt_token_has_its_rank(server, top):
    prompt = text(20)
    (choice,) = server.post(COMPLETE, prompt=prompt, max_tokens=1, prompt_logprobs=top)["choices"]
    rows = zip(prompt[1:], choice["prompt_logprobs"][1:], server.llm.logits(prompt), strict=False)
    for token, entries, logits in rows:
        assert entries[str(token)]["rank"] == 1 + np.sum(logits > logits[token])
        assert sorted(entry["rank"] for entry in entries.values())[:top] == list(range(1, top + 1))


def test_a_session_of_miles(server):
    fields = {
        "logprobs": True,
        "return_meta_info": True,
        "return_routed_experts": True,
        "no_stop_trim": False,
    }
    fields |= {"input_ids": text(9), "routed_experts_start_len": 4, "max_tokens": 12, "ignore_eos": True}
    meta = server.post(CHAT, messages=ASK, seed=5, **fields)["choices"][0]["meta_info"]
    expected = complete(server.llm, text(9), sampled(return_experts=True))
    scores = zip(expected.logprobs, expected.token_ids, strict=True)
    assert meta["output_token_logprobs"] == [[*score, None] for score in scores]
    assert base64.b64decode(meta["routed_experts"]) == expected.experts[4:].tobytes()


def test_the_operators_defaults_yield_to_the_request(device):
    defaults = {"temperature": 0.5, "top_k": 3, "max_tokens": 7}
    with serving(engine(device), sampling_defaults=defaults, logprobs_mode="processed_logprobs") as server:
        for own in ({}, {"top_k": 0, "max_tokens": 3}):
            reply = server.post(COMPLETE, prompt="a", seed=5, logprobs=0, ignore_eos=True, **own)
            expected = complete(engine(device), "a", sampled(**defaults | own, logprobs_mode="processed"))
            assert reply["choices"][0]["logprobs"]["token_logprobs"] == expected.logprobs


@pytest.mark.parametrize(("mode", "count"), [(None, 1), ("raw", 0)])
def test_raw_logprobs_at_a_temperature_warn_once(device, mode, count):
    with serving(engine(device), logprobs_mode=mode) as server, warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for fields in ({"logprobs": 0}, {"logprobs": 0, "temperature": 0}, {"temperature": 0.7}):
            server.post(COMPLETE, prompt="a", max_tokens=1, **fields)
        assert not [each for each in seen if "--logprobs-mode" in str(each.message)]
        for _ in range(2):
            server.post(COMPLETE, prompt="a", max_tokens=1, logprobs=0, temperature=0.7)
    assert sum("--logprobs-mode" in str(each.message) for each in seen) == count


def test_each_offset_points_at_its_token(server):
    spelt = st.lists(st.sampled_from(["a", " ", "é", "😀", "<|turn|>", "<think>"]), min_size=1).map("".join)
    ids = st.lists(st.sampled_from([97, 98, 0x80, 0xC3, 0xA9, 0xF0, 0x9F, TURN]), min_size=1, max_size=8)

    @settings(max_examples=60)
    @given(spelt | ids, ids, st.booleans(), st.booleans())
    def check(prompt, output, skip, stream):
        fields = {"echo": True, "logprobs": 0, "skip_special_tokens": skip, "stream": stream}
        with saying(output):
            reply = server.post(COMPLETE, prompt=prompt, max_tokens=len(output), **fields)
        parts = [chunk["choices"][0] for chunk in (reply if stream else [reply])]
        said = "".join(part["text"] for part in parts)
        tokens, offsets = (
            [x for part in parts for x in part["logprobs"][k]] for k in ("tokens", "text_offset")
        )
        in_text = len(tokens) - len(output) if isinstance(prompt, str) else 0
        assert offsets == sorted(offsets)
        assert not in_text or said.startswith(prompt)
        for i, (token, offset) in enumerate(zip(tokens, offsets, strict=True)):
            skipped = skip and token == "<|turn|>" and i >= in_text
            assert skipped or token.startswith("bytes:") or said.startswith(token, offset)

    check()


def test_offsets_pass_over_what_sentencepiece_adds(tmp_path):
    tokenizer = load_tokenizer(write_sentencepiece_tokenizer(tmp_path))
    prompt = "<s>ab</s>b a"
    assert locate(tokenizer, prompt, tokenizer.encode(prompt)) == (prompt, [0, 0, 3, 5, 9, 10])
