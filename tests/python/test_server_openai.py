"""OpenAI's routes, through the official client, against the offline engine."""

import base64
import io
import json
import shutil

import jsonschema
import numpy as np
import openai
import pytest
from engine_support import complete, engine, folder, sampled, text
from server_support import ASK, NAME, saying, serving
from tiny_chats import ADD, FAMILIES, SAY, tool, write_chat
from tiny_tokenizers import EOS, TURN

import expertly as ex

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client calls /v1/completions

SAMPLED = {"model": NAME, "max_tokens": 12, "seed": 5}
ENDLESS = {"ignore_eos": True, "return_token_ids": True}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"enum": ["x", "é"]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def server(device):
    with serving(engine(device)) as client:
        yield client


@pytest.fixture(scope="module")
def offline(device):
    return engine(device)


def joined(chunks, index=0):
    return "".join(choice.text for chunk in chunks for choice in chunk.choices if choice.index == index)


def final_chat(server, **fields):
    """A streamed reply, as the official client adds it up."""
    with server.openai.chat.completions.stream(model=NAME, messages=ASK, **fields) as stream:
        return stream.until_done().current_completion_snapshot


def test_the_model_is_listed(server):
    (card,) = server.openai.models.list()
    assert (card.id, card.max_model_len) == (NAME, 512)
    assert server.openai.models.retrieve(NAME) == card
    with pytest.raises(openai.NotFoundError, match="'other' is not here") as refusal:
        server.openai.completions.create(model="other", prompt="a")
    assert refusal.value.code == "model_not_found"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0},
        {"top_p": 0.5},
        {"top_k": 3},
        {"min_p": 0.4},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.3},
        {"logit_bias": {65: 6.5}},
    ],
    ids=str,
)
def test_each_sampling_field_reaches_the_engine(server, offline, options):
    reply = server.openai.completions.create(prompt="Hello", **SAMPLED, extra_body=ENDLESS | options)
    expected = complete(offline, "Hello", sampled(**options))
    assert (reply.choices[0].token_ids, reply.choices[0].text) == (expected.token_ids, expected.text)
    assert not options or expected != complete(offline, "Hello", sampled())


def test_a_batch_with_n_is_the_same_streamed(server, offline):
    prompts = [text(70), text(5, 1)]
    fields = {"prompt": prompts, "n": 3, **SAMPLED, "extra_body": {"ignore_eos": True}}
    reply = server.openai.completions.create(**fields)
    *chunks, last = server.openai.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    )
    expected = [
        output.text for result in offline.generate(prompts, sampled(n=3)) for output in result.outputs
    ]
    assert [choice.text for choice in reply.choices] == [joined(chunks, i) for i in range(6)] == expected
    assert [(choice.index, choice.finish_reason) for choice in reply.choices] == [
        (i, "length") for i in range(6)
    ]
    assert [chunk.choices[0].finish_reason for chunk in chunks].count("length") == 6
    for usage in (reply.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (75, 72, 147)
    assert last.usage.prompt_tokens_details.cached_tokens == 64


def test_usage_can_come_with_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.post(
        "/v1/completions", prompt="a", stream=True, stream_options=options, **SAMPLED, **ENDLESS
    )
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [*range(1, 13), 12]


@pytest.mark.parametrize(
    ("tokens", "fields", "said", "finish", "stop_reason"),
    [
        (b"\xf0\x9f\x98\x80\x80A", {}, "\U0001f600\ufffdA", "length", None),
        (b'\0"\\\n\n\0', {}, '\0"\\\n\n\0', "length", None),
        (b"aENDb", {"stop": "END"}, "a", "stop", "END"),
        (b"aE", {"stop": ["END"]}, "aE", "length", None),
        (b"aENDb", {"stop": "END", "include_stop_str_in_output": True}, "aEND", "stop", "END"),
        (b"abc", {"stop_token_ids": [98]}, "a", "stop", 98),
        (b"abc", {"stop_token_ids": [98], "include_stop_str_in_output": True}, "ab", "stop", 98),
        ([97, EOS, 98], {}, "a", "stop", None),
        ([97, EOS, 98], {"ignore_eos": True}, "ab", "length", None),
        ([97, TURN], {"skip_special_tokens": False}, "a<|turn|>", "length", None),
    ],
)
def test_text_and_its_end(server, tokens, fields, said, finish, stop_reason):
    fields = {"max_tokens": len(tokens), "extra_body": fields}
    with saying(tokens):
        whole = server.openai.completions.create(model=NAME, prompt="a", **fields).choices[0]
        chunks = list(server.openai.completions.create(model=NAME, prompt="a", stream=True, **fields))
        chat = server.openai.chat.completions.create(model=NAME, messages=ASK, **fields).choices[0]
        streamed_chat = final_chat(server, **fields).choices[0]
    assert whole.text == joined(chunks) == chat.message.content == streamed_chat.message.content == said
    for choice in (whole, chunks[-1].choices[0], chat):
        assert (choice.finish_reason, choice.stop_reason) == (finish, stop_reason)


def test_logprobs_of_a_completion(server, offline):
    fields = {"prompt": "Hello", "logprobs": 3, **SAMPLED, "extra_body": ENDLESS}
    scores = server.openai.completions.create(**fields).choices[0].logprobs
    expected = complete(offline, "Hello", sampled(logprobs=3))
    assert scores.token_logprobs == expected.logprobs
    for i, top in enumerate(scores.top_logprobs):
        assert set(top.values()) == {*expected.top_logprobs[i].values(), expected.logprobs[i]}
        assert top[scores.tokens[i]] == expected.logprobs[i]
    chunks = [chunk.choices[0].logprobs for chunk in server.openai.completions.create(**fields, stream=True)]
    for name, values in scores:
        assert [value for chunk in chunks for value in getattr(chunk, name)] == values


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_with_no_new_tokens_scores_the_prompt(server, offline, stream):
    reply = server.post("/v1/completions", prompt="hé!", echo=True, logprobs=1, max_tokens=0, stream=stream)
    (choice,) = (reply[0] if stream else reply)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("hé!", "length")
    scores = choice["logprobs"]
    assert scores["token_logprobs"] == offline.generate("hé!", sampled(prompt_logprobs=0))[0].prompt_logprobs
    assert scores["tokens"] == ["h", r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert (scores["text_offset"], scores["top_logprobs"][0]) == ([0, 1, 2, 2], None)


def test_a_chat_gives_what_a_rollout_needs(server, offline):
    more = ENDLESS | {"prompt_logprobs": 1, "return_routed_experts": True}
    reply = server.openai.chat.completions.create(
        messages=ASK, logprobs=True, top_logprobs=2, **SAMPLED, extra_body=more
    )
    (result,) = offline.chat(ASK, sampled(logprobs=2, prompt_logprobs=1, return_experts=True))
    choice, expected = reply.choices[0], result.outputs[0]
    assert (reply.prompt_token_ids, choice.token_ids) == (result.prompt_token_ids, expected.token_ids)
    assert choice.weight_versions == [{"version": "0", "start": 0, "end": 12}]
    assert np.array_equal(np.load(io.BytesIO(base64.b64decode(choice.routed_experts))), expected.experts)
    for i, entry in enumerate(choice.logprobs.content):
        assert entry.logprob == expected.logprobs[i]
        assert [top.logprob for top in entry.top_logprobs] == list(expected.top_logprobs[i].values())
        assert expected.token_ids[i] > 255 or entry.bytes == [expected.token_ids[i]]
    assert reply.prompt_logprobs[0] is None
    for i, token in list(enumerate(result.prompt_token_ids))[1:]:
        (likeliest,) = result.prompt_top_logprobs[i]
        assert reply.prompt_logprobs[i][str(token)]["logprob"] == result.prompt_logprobs[i]
        assert reply.prompt_logprobs[i][str(likeliest)]["rank"] == 1


def test_a_schema_is_enforced_on_every_route(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    fields = {"response_format": wanted, "n": 3, "max_tokens": 400, "seed": 1}
    texts = [choice.message.content for choice in final_chat(server, **fields).choices]
    texts += [choice["text"] for choice in server.post("/v1/completions", prompt="a", **fields)["choices"]]
    sampling = {"json_schema": json.dumps(SCHEMA), "max_new_tokens": 400, "sampling_seed": 1}
    texts.append(server.post("/generate", text="a", sampling_params=sampling)["text"])
    assert len(texts) == 7
    for each in texts:
        jsonschema.validate(json.loads(each), SCHEMA)


@pytest.mark.parametrize("name", FAMILIES)
def test_reasoning_and_tool_calls(device, tmp_path, name):
    shutil.copytree(folder(), tmp_path, dirs_exist_ok=True)
    tokens = [*write_chat(tmp_path, name).encode(FAMILIES[name].reply), EOS]
    if name == "harmony":  # whose reply ends at its first call
        expected = [("add", json.loads(ADD))]
    else:
        expected = [("add", json.loads(ADD)), ("say", json.loads(SAY))]
    types = {"a": {"type": "integer"}, "b": {"type": "array"}}
    tools = [tool("add", parameters={"properties": types}), tool("say")]
    with serving(ex.LLM(tmp_path, device, cache_tokens=512)) as server:
        create = server.openai.chat.completions.create
        with saying(tokens):
            replies = create(model=NAME, messages=ASK, tools=tools), final_chat(server, tools=tools)
    for reply in replies:
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm.", "Well.")
        assert [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls] == expected
        assert reply.choices[0].finish_reason == "tool_calls"


def test_a_named_tool_is_called_even_by_random_weights(device, tmp_path):
    shutil.copytree(folder(), tmp_path, dirs_exist_ok=True)
    fields = {"tools": [tool("pick", parameters=SCHEMA)], "tool_choice": tool("pick"), "seed": 1}
    no_reasoning = {"chat_template_kwargs": {"opening": "</think>"}}
    write_chat(tmp_path, "hermes")
    with serving(ex.LLM(tmp_path, device, cache_tokens=512)) as server:
        (call,) = final_chat(server, **fields, extra_body=no_reasoning).choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_that_fails_raises_in_the_client(server, stream):
    with saying([97]), pytest.raises(openai.APIError, match="the matcher failed"):
        list(server.openai.completions.create(model=NAME, prompt="a", stream=stream))
