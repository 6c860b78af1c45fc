"""Each dialect's parser, and the grammar that must agree with it."""

import json
import re

import jsonschema
import pytest
from grammar_walks import fits, walk
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_chats import ADD, FAMILIES, SAY, deepseek, parse, summary, tool, write_chat
from tiny_tokenizers import EOS

from expertly.errors import Error
from expertly.text import Chat, TextStream
from expertly.text.grammar import JsonGrammar

ASK = [{"role": "user", "content": "a"}]
SCHEMAS = {
    "add": {
        "properties": {"a": {"type": "integer"}, "b": {"type": "array", "maxItems": 2}},
        "required": ["a"],
        "additionalProperties": False,
    },
    "say": {"properties": {"text": {"type": "string"}}, "required": ["text"], "additionalProperties": False},
    "say_more": {
        "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}},
        "properties": {
            "tone": {"type": "string", "enum": ["1", "1 loud"]},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "times": {"anyOf": [{"$ref": "#/$defs/digit"}, {"type": "string", "maxLength": 2}]},
        },
        "required": ["tone", "code", "times"],
        "additionalProperties": False,
    },
}
TOOLS = [tool(name, parameters=schema) for name, schema in SCHEMAS.items()]
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "object", **SCHEMAS["say"]}}}
families = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return {name: write_chat(tmp_path_factory.mktemp("chat"), name) for name in FAMILIES}


@pytest.fixture(scope="module")
def turn(tokenizers):
    return lambda name, **fields: Chat(tokenizers[name]).turn(ASK, **{"tools": TOOLS} | fields)


@families
def test_a_reply_token_by_token(tokenizers, name):
    tokenizer = tokenizers[name]
    chat = Chat(tokenizer)
    stream = TextStream(tokenizer, [], keep=chat.keep_token_ids)
    pieces = map(stream.push, [*tokenizer.encode(FAMILIES[name].reply), EOS])
    reply = parse(chat.turn(ASK, tools=TOOLS), *pieces)
    assert chat.dialect.name == name
    assert summary(reply) == ("Hm.", "Well.", [("add", ADD), ("say", SAY)])
    assert len({call.id for call in reply.tool_calls}) == 2


@families
def test_arguments_stream(turn, name):
    text = FAMILIES[name].reply
    delta = turn(name).parser().push(text[: text.index("é") + 1])
    assert delta.tool_calls[1].arguments == '{"text": "é'


@families
@settings(max_examples=150)
@given(data=st.data())
def test_cuts_change_nothing(turn, name, data):
    """A good reply is damaged at random, and then cut at random and at every letter."""
    parts = re.findall(r"<[^<>]*>|\w+|.", FAMILIES[name].reply, re.DOTALL)
    for _ in range(data.draw(st.integers(0, 4))):
        at = data.draw(st.integers(0, len(parts) - 1))
        parts[at : at + data.draw(st.integers(0, 3))] = data.draw(
            st.lists(st.sampled_from(parts), max_size=2)
        )
    text = "".join(parts)[: data.draw(st.none() | st.integers(0, 400))]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    fields = data.draw(st.sampled_from([{}, {"tools": None}, {"response_format": FORMAT}]))
    asked = turn(name, **fields)
    whole = summary(parse(asked, text))
    assert summary(parse(asked, *text)) == whole
    assert (
        summary(parse(asked, *(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)))) == whole
    )


@families
def test_no_text_is_lost(turn, name):
    """Wherever a reply is cut off, or something strays into it, that comes out somewhere."""
    text, asked = FAMILIES[name].reply, turn(name)
    for end in range(len(text) + 1):
        for rest in ("", text[end:]):
            assert "§" in repr(parse(asked, text[:end] + "§" + rest)), text[:end]
        found = repr(summary(parse(asked, text[:end])))
        assert all(word in found for word in ("Hm", "Well", "add", "2.5", "say", "é") if word in text[:end])


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", " a <b> \n", " a <b> \n", []),
        ("hermes", "<think>\n\n</think>\n\n  a <think>", "  a <think>", []),
        ("hermes", "Use <tool_call> tags.", None, []),
        ("hermes", '<tool_call>\n{"name": "ad', None, []),
        ("hermes", '<tool_call>{"name": 3, "arguments": {}}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": ', "", [("f", '{"a": ')]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {a</tool_call>b', "b", [("f", "{a")]),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", [("f", '{"a": 1}')]),
        ("hermes", 'a\n<tool_call>{"name": "f"}</tool_call>\nb', "a\n\nb", [("f", "{}")]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", '{"a": 1}')]),
        ("granite", '<tool_call>[{"arguments": {}, "name": "f"}]', "", [("f", "{}")]),
        (
            "deepseek-v3.1",
            deepseek("[calls begin][call begin]f[sep][call end][calls end]"),
            "",
            [("f", "{}")],
        ),
        ("deepseek-v3", deepseek("[calls begin][call begin]function[sep]f[call end]"), None, []),
        ("harmony", "<|channel|>final<|message|>a<|return|>", "a", []),
        ("harmony", "<|channel|>analysis to=python code<|message|>1 + 1<|call|>", "", [("python", "1 + 1")]),
        ("harmony", "<|channel|>commentary to=functions.f", None, []),
        ("harmony", "<|channel|>fin", "", []),
        ("harmony", "Plain words.", None, []),
        ("qwen3-coder", "<tool_call>\n<function=say>\n<parameter=text>\n12", "", [("say", '{"text": "12')]),
        (
            "qwen3-coder",
            "<tool_call><function=say_more><parameter=code>12</parameter><parameter=x>True</parameter>"
            "<parameter=y>NaN</parameter></function></tool_call>",
            "",
            [("say_more", '{"code": "12", "x": true, "y": "NaN"}')],
        ),
    ],
)
def test_odd_replies(turn, name, text, content, calls):
    assert summary(parse(turn(name), text)) == ("", text if content is None else content, calls)


def test_without_tools_nothing_is_a_call(turn):
    text = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    assert summary(parse(turn("hermes", tool_choice="none"), text)) == ("", text, [])


@pytest.mark.parametrize(
    ("opening", "text", "reasoning", "content"),
    [
        ("<think>\n", "a</think>b", "a", "b"),
        ("<think>", "<think>a", "a", ""),
        ("<think>\n\n</think>\n\n", "<think>a</think>b", "", "<think>a</think>b"),
        ("", "a</think>b", "", "a</think>b"),
    ],
)
def test_the_prompt_opens_or_closes_the_reasoning(turn, opening, text, reasoning, content):
    asked = turn("deepseek-v3.1", template_variables={"opening": opening})
    assert summary(parse(asked, text)) == (reasoning, content, [])


def test_ids_and_ends(tokenizers, turn):
    calls = parse(turn("kimi-k2"), FAMILIES["kimi-k2"].reply).tool_calls
    assert [call.id for call in calls] == ["functions.add:0", "functions.say:1"]
    harmony = tokenizers["harmony"]
    assert Chat(harmony).stop_token_ids == set(harmony.encode("<|call|><|return|>"))


def walks(tokenizer, seeds=8, **fields):
    chat, grammar = Chat(tokenizer), JsonGrammar(tokenizer, 300, [EOS])
    turn = chat.turn(ASK, **fields)
    assert turn.constrained
    for seed in range(seeds):
        stream = TextStream(tokenizer, [], keep=chat.keep_token_ids)
        reply = parse(turn, *map(stream.push, walk(turn.matcher(grammar), tokenizer, [EOS], seed)))
        for call in reply.tool_calls:
            json.loads(call.arguments)
        yield reply


@families
@pytest.mark.parametrize("markers", [True, False])
def test_forced_calls(tmp_path, name, markers):
    tokenizer = write_chat(tmp_path, name, markers)
    named = list(walks(tokenizer, tools=TOOLS, tool_choice=tool("say_more")))
    assert {tuple(call.name for call in reply.tool_calls) for reply in named} == {("say_more",)}
    for reply in (*named, *walks(tokenizer, tools=TOOLS, tool_choice="required")):
        assert reply.tool_calls
        assert not reply.content
        for call in reply.tool_calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


@families
@pytest.mark.parametrize("opening", ["", "<think>", "</think>"])
def test_only_the_answer_is_held_to_the_schema(tokenizers, name, opening):
    own = {"<think>": "<|channel>thought", "</think>": "<channel|>"} if name == "gemma-4" else {}
    spelt = own.get(opening, opening)
    replies = list(walks(tokenizers[name], 12, response_format=FORMAT, template_variables={"opening": spelt}))
    for reply in replies:
        jsonschema.validate(json.loads(reply.content), FORMAT["json_schema"]["schema"])
    assert any(reply.reasoning for reply in replies) == (opening != "</think>" or name == "harmony")


@families
def test_an_answer_or_a_call(tokenizers, name):
    replies = list(walks(tokenizers[name], 12, tools=TOOLS, response_format=FORMAT))
    assert {bool(reply.tool_calls) for reply in replies} == {False, True}
    assert all(reply.tool_calls or "text" in json.loads(reply.content) for reply in replies)


@families
def test_strict_tools_leave_the_choice_free(tokenizers, name):
    tools = [tool("add", parameters=SCHEMAS["add"], strict=True)]
    replies = list(walks(tokenizers[name], 16, tools=tools, parallel_tool_calls=False))
    assert {len(reply.tool_calls) for reply in replies} == {0, 1}
    for call in (call for reply in replies for call in reply.tool_calls):
        jsonschema.validate(json.loads(call.arguments), SCHEMAS["add"])


@families
def test_the_grammar_allows_what_models_write(tokenizers, turn, name):
    tokenizer, text = tokenizers[name], FAMILIES[name].reply
    text = re.sub(r"<\|channel\|>commentary<.*?assistant|<\|call\|>.*|Well\.\n*| </tool_call>```", "", text)
    matcher = turn(name, tool_choice="required").matcher(JsonGrammar(tokenizer, 300, [EOS]))
    assert fits(matcher, [*tokenizer.encode(text), EOS])


def test_markers_spelt_out(tokenizers, turn):
    """The grammar and the parser agree: one ends the reasoning, and one in a string is only text."""
    asked, answer = turn("hermes", response_format=FORMAT), '{"text": "<tool_call>{\\"name\\": 1}"}'
    grammar, think = JsonGrammar(tokenizers["hermes"], 300, [EOS]), tokenizers["hermes"].encode("<think>")
    assert not fits(asked.matcher(grammar), [*think, *b"a</think>b"])
    assert fits(asked.matcher(grammar), [*think, *b"a</think>", *answer.encode(), EOS])
    answer = '{"text": "<|end|>"}'
    assert (
        parse(turn("harmony", response_format=FORMAT), f"<|channel|>final<|message|>{answer}").content
        == answer
    )


@pytest.mark.parametrize(
    ("name", "schema", "message"),
    [
        ("hermes", {"propertyNames": {}}, "propertyNames"),
        ("qwen3-coder", {"minProperties": 1}, "minProperties"),
        ("qwen3-coder", {"required": 3}, "required"),
        ("qwen3-coder", {"properties": {"a": {"$ref": "#"}}}, "'a'"),
    ],
)
def test_calls_that_cannot_be_forced(tokenizers, turn, name, schema, message):
    asked = turn(name, tools=[tool("f", parameters=schema)], tool_choice="required")
    with pytest.raises(Error, match=message):
        asked.matcher(JsonGrammar(tokenizers[name], 300, [EOS]))
