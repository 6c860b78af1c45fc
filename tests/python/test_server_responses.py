"""/v1/responses, through OpenAI's client and its agents SDK."""

import asyncio
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from server_chats import call, replying, serving_chat
from server_support import NAME, saying

ADD = {"type": "function", "name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}
REPLY = f"<think>Hm.</think>Well.{call('add', a=1)}{call('add', a=2)}"
NO_REASONING = {"reasoning": {"effort": "none"}}


class Answer(pydantic.BaseModel):
    yes: bool


@pytest.fixture(scope="module")
def server(device):
    with serving_chat(device) as client:
        yield client


def respond(server, stream, **fields):
    if not stream:
        return server.openai.responses.create(model=NAME, **fields)
    with server.openai.responses.stream(model=NAME, **fields) as events:
        return list(events)[-1].response


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_calls_go_back_as_history(server, stream):
    fields = {"instructions": "Be brief. " * 8, "tools": [ADD]}
    with replying(server, REPLY, "Three.") as prompts:
        first = respond(server, stream, input="Add.", **fields)
        thought, message, *calls = first.output
        results = [{"type": "function_call_output", "call_id": c.call_id, "output": "ok"} for c in calls]
        history = [{"role": "user", "content": "Add."}, *first.output, *results]
        second = respond(server, stream, input=history, **fields)
    assert (thought.content[0].text, message.content[0].text, first.status) == ("Hm.", "Well.", "completed")
    assert [(c.name, json.loads(c.arguments)) for c in calls] == [("add", {"a": 1}), ("add", {"a": 2})]
    assert first.usage.output_tokens_details.reasoning_tokens == len(["<think>", *"Hm."])
    assert (
        prompts[1] == prompts[0] + REPLY.replace("\n", "") + "<|end|>" + "[tool]ok<|end|>" * 2 + "[assistant]"
    )
    usage = second.usage
    assert (second.output_text, usage.output_tokens) == ("Three.", 7)
    assert usage.input_tokens == len(server.llm.tokenizer.encode(prompts[1])) == usage.total_tokens - 7
    assert usage.input_tokens_details.cached_tokens >= first.usage.input_tokens // 64 * 64 > 0


def test_every_event_has_the_clients_type_and_they_add_up(server):
    fields = {"input": "Add.", "tools": [ADD], "text": {"verbosity": "low"}}
    with replying(server, REPLY, REPLY):
        whole, events = (server.post("/v1/responses", **fields, stream=stream) for stream in (False, True))
    Response.model_validate(whole)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[0]["response"]["output"]) == ("response.created", [])
    said = ["".join(e.get("delta", "") for e in events if e.get("output_index") == i) for i in range(4)]
    for items in (whole["output"], events[-1]["response"]["output"]):
        assert [item.get("arguments") or item["content"][0]["text"] for item in items] == said


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_cut_anywhere_is_incomplete_and_can_be_sent_back(server, stream):
    for length in range(1, len(server.llm.tokenizer.encode(REPLY)), 7):
        with replying(server, REPLY, "Yes."):
            cut = respond(server, stream, input="Add.", tools=[ADD], max_output_tokens=length)
            again = [{"role": "user", "content": "Add."}, *cut.output, {"role": "user", "content": "More?"}]
            assert respond(server, False, input=again, tools=[ADD]).output_text == "Yes."
        assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_random_weights_are_held_to_a_format_and_a_tool(server):
    fields = {"model": NAME, "input": "Well?", "extra_body": {"seed": 1}, **NO_REASONING}
    assert isinstance(server.openai.responses.parse(**fields, text_format=Answer).output_parsed, Answer)
    pick = {"type": "function", "name": "pick", "parameters": Answer.model_json_schema()}
    pick["parameters"]["additionalProperties"] = False
    only = {"type": "function", "name": "pick"}
    for choice in (only, {"type": "allowed_tools", "mode": "required", "tools": [only]}):
        more = {"tools": [ADD, pick], "tool_choice": choice, "parallel_tool_calls": False}
        (made,) = server.openai.responses.create(**fields, **more).output
        assert (made.name, type(Answer.model_validate_json(made.arguments))) == ("pick", Answer)


def test_a_function_in_a_namespace(server):
    tools = [{"type": "namespace", "name": "sums", "description": "Arithmetic.", "tools": [ADD]}]
    with replying(server, call("sums__add", a=1), "") as prompts:
        (made,) = respond(server, False, input="Add.", tools=tools).output
        respond(server, False, input=[made], tools=tools)
    assert (made.namespace, made.name) == ("sums", "add")
    assert (prompts[1].count("sums__add"), prompts[1].count("Arithmetic.")) == (2, 1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id cannot be used"),
        ({"conversation": "conv_1"}, "send the whole conversation in input"),
        ({"input": [{"id": "msg_1"}]}, "input[0] is a reference"),
        ({"input": None}, "input is required"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0] has type"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id is required"),
        ({"tools": [{"type": "web_search"}]}, "tools[0] has type 'web_search'"),
        ({"tools": [ADD | {"strict": 1}]}, "tools[0].strict is 1"),
        ({"background": True}, "background is True"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "/v1/chat/completions"),
        ({"n": 2}, "one reply"),
    ],
    ids=lambda value: f"{value!s:.30}",
)
def test_what_is_refused(server, fields, message):
    assert message in server.refusal("/v1/responses", **{"input": "a"} | fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_raises_in_the_client(server, stream):
    with saying([97]), pytest.raises(openai.APIError, match="the matcher failed"):
        respond(server, stream, input="a")


def test_the_agents_sdk_runs_a_loop_of_two_tools(server, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    import agents

    agents.set_tracing_disabled(True)
    agents.set_trace_processors([])

    @agents.function_tool
    def add(a: int, b: int) -> int:
        return a + b

    @agents.function_tool
    def double(a: int) -> int:
        return 2 * a

    async def run():
        agent = agents.Agent("sums", instructions="Calculate.", model=NAME, tools=[add, double])
        whole = await agents.Runner.run(agent, "Twice 3 + 4?")
        streamed = agents.Runner.run_streamed(agent, "Twice 3 + 4?")
        async for _ in streamed.stream_events():
            pass
        return whole, streamed

    replies = f"<think>First add.</think>{call('add', a=3, b=4)}", call("double", a=7), "14."
    with replying(server, *replies * 2) as prompts:
        results = asyncio.run(run())
    assert [(each.final_output, each.context_wrapper.usage.requests) for each in results] == [("14.", 3)] * 2
    assert prompts[:3] == prompts[3:]
    assert prompts[1].endswith("[tool]7<|end|>[assistant]")
    assert prompts[2].endswith("[tool]14<|end|>[assistant]")
    assert "<think>First add.</think>" in prompts[2]
