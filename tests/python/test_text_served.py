"""Odd replies through the server, read by OpenAI's client and sent back as they came."""

import json

import pytest
from server_chats import replying, serving_chat
from server_support import NAME
from tiny_chats import tool

ASK = [{"role": "user", "content": "a"}]
TOOLS = [tool("note")]
CALL = '<tool_call>{"name": "take note", "arguments": {"city": "Oslo"}}</tool_call>'


@pytest.fixture(scope="module")
def server():
    with serving_chat("cpu") as running:
        yield running


@pytest.mark.parametrize(
    ("said", "max_tokens", "finish", "arguments"),
    [
        (f"<think>So.{CALL}", 200, "tool_calls", '{"city": "Oslo"}'),
        (CALL, 47, "length", '{"city": "O'),
        (CALL.partition("slo")[0], 200, "stop", '{"city": "O'),
    ],
)
def test_the_server_takes_its_own_message_back(server, said, max_tokens, finish, arguments):
    create = server.openai.chat.completions.create
    with replying(server, said, "Done") as prompts:
        (choice,) = create(model=NAME, messages=ASK, tools=TOOLS, max_tokens=max_tokens).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.arguments) == (finish, arguments)
        history = [*ASK, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "b"}]
        assert create(model=NAME, messages=history, tools=TOOLS).choices[0].message.content == "Done"
    assert (arguments if finish == "tool_calls" else json.dumps(arguments)) in prompts[1]


def test_a_stop_string_in_the_reasoning(server):
    fields = {"stop": ["Question:"], "extra_body": {"chat_template_kwargs": {"opening": "<think>"}}}
    with replying(server, "Restate. Question: x</think>Four.Question: y"):
        message = server.openai.chat.completions.create(model=NAME, messages=ASK, **fields).choices[0].message
    assert (message.reasoning_content, message.content) == ("Restate. Question: x", "Four.")
