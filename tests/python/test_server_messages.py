"""/v1/messages, through Anthropic's client."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from server_chats import call, replying, serving_chat
from server_support import ASK, NAME, saying

ADD = {"name": "add", "input_schema": {"type": "object", "properties": {"a": {"type": "integer"}}}}
REPLY = f"<think>Hm.</think>Well.{call('add', a=1)}{call('add', a=2)}"
KEY = {"x-api-key": "key"}
NO_THINKING = {"thinking": {"type": "disabled"}}
either_way = pytest.mark.parametrize("stream", [False, True])


class Answer(pydantic.BaseModel, extra="forbid"):
    yes: bool


@pytest.fixture(scope="module")
def server(device):
    with (
        serving_chat(device, api_key="key") as client,
        anthropic.Anthropic(base_url=client.url, api_key="key", max_retries=0) as client.anthropic,
    ):
        yield client


def send(server, stream, **fields):
    fields = {"model": NAME, "max_tokens": 200, "messages": ASK} | fields
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


@either_way
def test_thinking_text_and_calls_go_back_as_history(server, stream):
    system = [{"type": "text", "text": "Be brief. " * 8, "cache_control": {"type": "ephemeral"}}]
    fields = {"system": system, "tools": [ADD]}
    with replying(server, REPLY, "Three.") as prompts:
        first = send(server, stream, **fields)
        thought, text, *calls = first.content
        results = [
            {"type": "tool_result", "tool_use_id": calls[0].id, "content": "ok"},
            {"type": "tool_result", "tool_use_id": calls[1].id, "content": "no", "is_error": True},
            {"type": "text", "text": "So?"},
        ]
        history = [
            *ASK,
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": results},
        ]
        second = send(server, stream, messages=history, **fields)
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "Well.", "tool_use")
    assert [(each.name, each.input) for each in calls] == [("add", {"a": 1}), ("add", {"a": 2})]
    rest = "<|end|>[tool]ok<|end|>[tool]Error: no<|end|>[user]So?<|end|>[assistant]"
    assert prompts[1] == prompts[0] + REPLY.replace("\n", "") + rest
    usage = second.usage
    assert (second.content[0].text, second.stop_reason, usage.output_tokens) == ("Three.", "end_turn", 7)
    counted = server.anthropic.messages.count_tokens(model=NAME, messages=history, **fields).input_tokens
    assert counted == len(server.llm.tokenizer.encode(prompts[1]))
    assert counted - usage.input_tokens == usage.cache_read_input_tokens > 0


def test_every_event_has_the_clients_type(server):
    fields = {"messages": ASK, "tools": [ADD], "max_tokens": 200}
    with replying(server, REPLY, REPLY):
        whole, events = (server.ask("/v1/messages", fields | {"stream": s}, KEY).body for s in (False, True))
    Message.model_validate(whole)
    events = [event for event in events if event["type"] != "ping"]
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    blocks = [f"content_block_{edge}" for _ in range(4) for edge in ("start", "stop")]
    outline = [event["type"] for event in events if event["type"] != "content_block_delta"]
    assert outline == ["message_start", *blocks, "message_delta", "message_stop"]


def test_a_reply_cut_anywhere_is_the_same_streamed_and_can_be_sent_back(server):
    for length in range(1, len(server.llm.tokenizer.encode(REPLY)), 7):
        with replying(server, REPLY, REPLY, "Yes."):
            whole, streamed = (send(server, s, tools=[ADD], max_tokens=length) for s in (False, True))
            again = [*ASK, {"role": "assistant", "content": whole.content}, *ASK]
            assert send(server, False, tools=[ADD], messages=again).content[0].text == "Yes."
        said = [
            [block.model_dump(include={"text", "thinking", "name", "input"}) for block in reply.content]
            for reply in (whole, streamed)
        ]
        assert (said[0], whole.stop_reason, streamed.stop_reason) == (said[1], "max_tokens", "max_tokens")


@either_way
def test_arguments_that_are_not_json_are_not_lost(server, stream):
    with replying(server, '<tool_call>\n{"name": "add", "arguments": {"a": one}}\n</tool_call>'):
        (made,) = send(server, stream, tools=[ADD]).content
    assert made.input == {"INVALID_JSON": '{"a": one}'}


@either_way
def test_a_stop_sequence_bounds_the_answer_only(server, stream):
    with replying(server, "<think>END?</think>Four.END no"):
        reply = send(server, stream, stop_sequences=["END"])
    assert (reply.content[0].thinking, reply.content[1].text) == ("END?", "Four.")
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END")


def test_what_reaches_the_prompt(server):
    billing = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    with replying(server, "", "", " is blue.") as prompts:
        send(server, False, **NO_THINKING)
        send(server, False, system=billing, metadata={"user_id": "a"}, output_config={"effort": "high"})
        reply = send(server, False, messages=[*ASK, {"role": "assistant", "content": "The sky"}])
    turn = "[user]Hi<|end|>[assistant]"
    assert prompts == [f"{turn}<think></think>", f"[system]Be brief.<|end|>{turn}", f"{turn}The sky"]
    assert reply.content[0].text == " is blue."


def test_random_weights_are_held_to_a_format_a_tool_and_a_budget(server):
    fields = {"model": NAME, "messages": ASK, "max_tokens": 400, "extra_body": {"seed": 1}, **NO_THINKING}
    assert isinstance(server.anthropic.messages.parse(**fields, output_format=Answer).parsed_output, Answer)
    pick = {"name": "pick", "input_schema": Answer.model_json_schema()}
    for choice in ({"type": "tool", "name": "pick"}, {"type": "any", "disable_parallel_tool_use": True}):
        (made,) = server.anthropic.messages.create(**fields, tools=[pick], tool_choice=choice).content
        Answer.model_validate(made.input)
    always_a = {"logit_bias": {ord("a"): 100}, "chat_template_kwargs": {"opening": "<think>"}}
    budget = {"type": "enabled", "budget_tokens": 5}
    thought, answer = send(server, False, thinking=budget, max_tokens=12, extra_body=always_a).content
    assert (thought.thinking, set(answer.text)) == ("aaaaa", {"a"})


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"model": "other"}, "not_found_error", "'other' is not here"),
        ({"extra_headers": {"Authorization": "", "x-api-key": "wrong"}}, "authentication_error", "API key"),
        ({"system": "a" * 3000}, "invalid_request_error", "prompt is too long"),
        ({"system": "a" * (9 << 20)}, "request_too_large", "over the limit"),
        ({"max_tokens": None}, "invalid_request_error", "max_tokens is required"),
        ({"container": "a"}, "invalid_request_error", "container is 'a'"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "invalid_request_error", "tools[0].type"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "invalid_request_error",
            "'image'",
        ),
    ],
    ids=lambda value: f"{value!s:.30}",
)
def test_errors_have_anthropics_body(server, fields, error, message):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        send(server, False, timeout=60, **fields)
    body = refusal.value.body
    assert (body["type"], body["error"]["type"]) == ("error", error)
    assert message in body["error"]["message"]


@either_way
def test_a_failure_raises_in_the_client(server, stream):
    with saying([97]), pytest.raises(anthropic.APIStatusError, match="the matcher failed"):
        send(server, stream)
