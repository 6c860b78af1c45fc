"""From an OpenAI client's fields to a prompt."""

import copy

import pytest
from tiny_chats import FAMILIES, tool, write_chat
from tiny_tokenizers import write_byte_tokenizer
from transformers import AutoTokenizer

from expertly.errors import Error
from expertly.text import Chat, load_tokenizer

ASK = [{"role": "user", "content": "a"}]
TOOLS = [tool("first", description="the earlier"), tool("second", parameters={"type": "object"})]
CALLS = [
    {"id": "x", **tool("first", arguments='{"city": "Tromsø"}')},
    {"id": "y", **tool("second", arguments="")},
]
CONVERSATION = [
    {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]},
    {"role": "user", "content": "Ask", "name": None},
    {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "y", "content": "result two"},
    {"role": "tool", "tool_call_id": "x", "content": [{"type": "text", "text": "result one"}]},
    {"role": "assistant", "content": "Done", "tool_calls": []},
]


def prompt(tokenizer, messages, **fields):
    return tokenizer.decode(Chat(tokenizer).turn(messages, **fields).prompt_ids, skip_special_tokens=False)


def test_ids_equal_those_of_transformers(tmp_path):
    # Later releases of transformers copy the reasoning to `thinking`, which only gpt-oss's template reads.
    template = (
        '{# <tool_call> "arguments" #}{{ tools | tojson }}{% for message in messages %}'
        "{{ message | dictsort | rejectattr('0', 'eq', 'thinking') | list | tojson(sort_keys=true) }}"
        "{% endfor %}{{ x }}"
    )
    tokenizer = load_tokenizer(write_byte_tokenizer(tmp_path, template))
    calls = [
        {"id": "x", **tool("first", arguments={"city": "Tromsø"})},
        {"id": "y", **tool("second", arguments={})},
    ]
    plain = [
        {"role": "system", "content": "Be\nbrief"},
        {"role": "user", "content": "Ask"},
        {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": calls},
        CONVERSATION[3],
        {"role": "tool", "tool_call_id": "x", "content": "result one"},
        {"role": "assistant", "content": "Done"},
    ]
    judged = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(plain, tools=TOOLS, x=1)
    turn = Chat(tokenizer).turn(CONVERSATION, tools=TOOLS, template_variables={"x": 1})
    assert turn.prompt_ids == judged["input_ids"]
    assert not turn.constrained


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("content", [None, "Let me see"])
def test_every_template_shows_everything(tmp_path, name, content):
    """They want arguments as objects or text and content as text or null, or have no place for a thing."""
    tokenizer, messages = write_chat(tmp_path, name), copy.deepcopy(CONVERSATION)
    messages[2]["content"] = content
    before = copy.deepcopy((messages, TOOLS))
    text = prompt(tokenizer, messages, tools=TOOLS)
    for part in ("the earlier", "Be\nbrief", "Tromsø", "result one", "result two", content or "Done"):
        assert text.count(part) == 1, part
    assert text.count("second") >= 2
    assert "'" + "city" not in text
    assert (messages, TOOLS) == before
    assert prompt(tokenizer, messages, tools=TOOLS, tool_choice="none") == text


def test_harmony_pairs_each_call_with_its_result(tmp_path):
    text = prompt(write_chat(tmp_path, "harmony"), [*CONVERSATION, {"role": "system", "content": "Late"}])
    assert text == (
        '[system]Be\nbrief\n\nLate[user]Ask[assistant]Hmfirst<|channel|><|message|>{"city": "Tromsø"}'
        "[toolx]result one[assistant]second<|channel|><|message|>{}[tooly]result two[assistant]Done"
    )


def test_kimi_renames_calls(tmp_path):
    assert "[toolfunctions.second:1]result two" in prompt(write_chat(tmp_path, "kimi-k2"), CONVERSATION)


def test_a_model_without_tools(tmp_path):
    chat = Chat(load_tokenizer(write_byte_tokenizer(tmp_path)))
    with pytest.raises(Error, match="no known form of tool call"):
        chat.turn(ASK, tools=TOOLS)
    with pytest.raises(Error, match="has tool_calls"):
        chat.turn(CONVERSATION)


def user(content):
    return [{"role": "user", "content": content}]


def called(*calls):
    return [*ASK, {"role": "assistant", "tool_calls": list(calls)}]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "at least one"),
        ({"messages": ["a"]}, r"messages\[0\]"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "robot"),
        ({"messages": user(None)}, r"messages\[0\].content"),
        ({"messages": user([{"type": "image_url", "image_url": {}}])}, "image_url.*only text"),
        ({"messages": user([{"type": "input_audio"}])}, "input_audio.*only text"),
        ({"messages": user([{"type": "text", "text": 1}])}, r"content\[0\].text"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "audio"),
        ({"messages": called(tool("f", arguments=[1]))}, r"messages\[1\].tool_calls\[0\].function.arg"),
        ({"messages": called({"type": "custom"})}, "custom"),
        ({"tools": {}}, "tools must be a list"),
        ({"tools": [tool("a b")]}, "'a b'"),
        ({"tools": [tool("f"), tool("f")]}, "repeats"),
        ({"tools": [tool("f", parameters=[])]}, "parameters"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": tool("third")}, "third"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ({"response_format": "json"}, "'json'"),
        ({"template_variables": {"messages": []}}, "template variables"),
    ],
)
def test_bad_requests(tmp_path, fields, message):
    with pytest.raises(Error, match=message):
        Chat(write_chat(tmp_path, "hermes")).turn(**{"messages": ASK} | fields)
