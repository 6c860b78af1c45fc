"""Gemma 4's notation for arguments, as its published template writes it."""

import json
from importlib.metadata import distribution

import pytest
from grammar_walks import fits
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_chats import FAMILIES, parse, tool
from tiny_tokenizers import EOS, write_byte_tokenizer

from expertly.text import Chat, JsonGrammar, load_tokenizer

ASK = [{"role": "user", "content": "Go"}]
KEYS = st.text("abZ_-", min_size=1, max_size=3)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-99, 99)
    | st.floats(-9, 9)
    | st.text('a1 :,{}[]"\\\né<', max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """With the template of the 26B and 31B models."""
    markers = [*FAMILIES["gemma-4"].markers.split(), "<|turn>", "<turn|>", "<|tool_response>"]
    folder = write_byte_tokenizer(tmp_path_factory.mktemp("gemma"), additional_special_tokens=markers)
    return load_tokenizer(folder, distribution("trl").locate_file("trl/chat_templates/gemma4_v10.jinja"))


def written(tokenizer, arguments):
    said = {"role": "assistant", "content": "", "tool_calls": [tool("f", arguments=arguments)]}
    text = tokenizer.render_chat([*ASK, said], add_generation_prompt=False)
    return text[text.index("<|tool_call>") :].removesuffix("<|tool_response>")


def allows(tokenizer, schema, arguments):
    turn = Chat(tokenizer).turn(ASK, tools=[tool("f", parameters=schema)], tool_choice="required")
    matcher = turn.matcher(JsonGrammar(tokenizer, 300, [EOS]))
    return fits(matcher, [*tokenizer.encode(written(tokenizer, arguments)), EOS])


@settings(max_examples=60)
@given(arguments=st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_arguments_come_back(tokenizer, arguments):
    turn = Chat(tokenizer).turn(ASK, tools=[tool("f")])
    (call,) = parse(turn, *written(tokenizer, arguments)).tool_calls
    assert json.loads(call.arguments) == arguments


def test_the_grammar_has_the_notation_at_every_level(tokenizer):
    stop = {"properties": {"to": {"type": "string"}, "By": {"enum": ["air", 2]}}, "required": ["to"]}
    stops = {"type": "array", "items": {"type": "object", **stop}}
    schema = {"properties": {"stops": stops, "more": {}}, "required": ["stops"]}
    good = {"stops": [{"to": 'a "b"', "By": "air"}, {"to": ""}], "more": {"x": [None, "y", 1.5]}}
    assert allows(tokenizer, schema, good)
    for wrong in ({}, {"stops": [{"By": 2}]}, {"stops": [{"to": 1}]}, {"stops": [{"to": "a", "By": "sea"}]}):
        assert not allows(tokenizer, schema, wrong)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{"a": "b:,", <|"|>c d<|"|>: True}', {"a": "b:,", "c d": True}),
        ("{url:http://x/y, n:None}", {"url": "http://x/y", "n": None}),
    ],
)
def test_other_spellings_are_forgiven(tokenizer, text, arguments):
    turn = Chat(tokenizer).turn(ASK, tools=[tool("f")])
    (call,) = parse(turn, f"<|tool_call>call:f{text}<tool_call|>").tool_calls
    assert json.loads(call.arguments) == arguments


def test_a_turn_goes_on_after_a_result(tokenizer):
    calls = [{"id": "a", **tool("f", arguments="{}")}]
    said = {"role": "assistant", "content": "Well.", "reasoning_content": "Hm.", "tool_calls": calls}
    chat, messages = Chat(tokenizer), [*ASK, said, {"role": "tool", "tool_call_id": "a", "content": "Done"}]
    turn = chat.turn(messages, tools=[tool("f")], template_variables={"enable_thinking": True})
    assert tokenizer.decode(turn.prompt_ids, False).endswith(
        "<|turn>model\n<|channel>thought\nHm.\n<channel|>Well.<|tool_call>call:f{}<tool_call|>"
        '<|tool_response>response:f{value:<|"|>Done<|"|>}<tool_response|><|channel>thought\n'
    )
    assert (turn.expected.reasoning, chat.turn(ASK).expected.reasoning) == ("open", "none")
    assert chat.stop_token_ids == set(tokenizer.encode("<turn|><|tool_response>"))
