"""Schemas however they are spelt, their limits, and the other kinds of constraint."""

import json
import re
import threading
from typing import Annotated, Literal

import jsonschema
import pytest
from grammar_walks import fits, walk
from pydantic import BaseModel, Field, TypeAdapter, create_model
from tiny_chats import K3_REPLY, REPLIES, parse, tool, write_chat
from tiny_tokenizers import EOS, write_byte_tokenizer

from expertly.errors import Error
from expertly.text import Chat, Constraint, JsonGrammar, load_tokenizer
from expertly.text.constraint import MAX_BRACKETS, MAX_RULES
from expertly.text.schema import MAX_PROPERTIES

ASK = [{"role": "user", "content": "a"}]
TAGGED = ["qwen3-coder", "glm", "minimax-m2", "kimi-k3", "deepseek-v4", "gemma-4"]


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    lives: Literal[8, 9] = 9


class Box(BaseModel, extra="forbid"):
    kind: Literal["box", "crate"]
    inside: "Pet | None" = None


Pet = Annotated[Cat | Box, Field(discriminator="kind")]


class Order(BaseModel, extra="forbid"):
    pet: Pet
    note: str | None
    size: Literal["1", "2"] | None = None


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(write_byte_tokenizer(tmp_path_factory.mktemp("bytes")))


@pytest.fixture(scope="module")
def grammar(tokenizer):
    return JsonGrammar(tokenizer, 260, [EOS])


def replies(tokenizer, seeds=6, **fields):
    turn, ends = Chat(tokenizer).turn(ASK, **fields), [tokenizer.eos_token_id]
    matcher = turn.matcher(JsonGrammar(tokenizer, 600, ends))
    return [
        parse(turn, tokenizer.decode(walk(matcher.fork(), tokenizer, ends, i), False)) for i in range(seeds)
    ]


def test_a_tagged_union(tokenizer, grammar):
    adapter = TypeAdapter(Pet)
    matcher, kinds = grammar.matcher(adapter.json_schema()), set()
    for seed in range(20):
        text = tokenizer.decode(walk(matcher.fork(), tokenizer, [EOS], seed))
        jsonschema.validate(json.loads(text), adapter.json_schema())
        kinds.add(type(adapter.validate_json(text)))
    assert kinds == {Cat, Box}


@pytest.mark.parametrize(
    "branches",
    [
        [{"type": "integer"}, {"type": "number"}],
        [{"const": 1}, {"const": 1.0}],
        [{"enum": ["a", "b"]}, {"type": "string"}],
        [{"properties": {"k": {"const": 1}}}, {"properties": {"k": {"const": 2}}}],  # Both allow 3.
        [{"type": "object", "properties": {"k": {"enum": ks}}} for ks in ([1, 2], [2, 3])],
    ],
)
def test_branches_that_overlap(grammar, branches):
    schema = {"oneOf": [{"$ref": "#/$defs/0"}, {"$ref": "#/$defs/1"}], "$defs": dict(enumerate(branches))}
    with pytest.raises(Error, match="oneOf may overlap: use anyOf"):
        grammar.matcher(json.loads(json.dumps(schema)))


TEXT = {"type": "string"}
SPELLINGS = [
    {"properties": {"a": {"$ref": "#/$defs/t"}}, "$defs": {"t": TEXT}},
    {"properties": {"a": {"allOf": [{"$ref": "#/definitions/a~1b"}]}}, "definitions": {"a/b": TEXT}},
    {"properties": {"a": {"$ref": "#/properties/b"}, "b": TEXT}},
    {"properties": {"a": {"$ref": "#text"}}, "$defs": {"t": {"$anchor": "text", **TEXT}}},
    {"properties": {"a": {"oneOf": [{"$ref": "#/$defs/t"}, {"type": "null"}]}}, "$defs": {"t": TEXT}},
    {"properties": {"a": {"type": "string", "nullable": True, "format": "path"}}},
    {"properties": {"a": {"enum": ["12", "x"]}}},
    {"properties": {"a": {"const": "12"}}},
    {"$ref": "#/$defs/root", "$defs": {"root": {"properties": {"a": TEXT}}}},
    {"allOf": [{"properties": {"b": TEXT}}, {"properties": {"a": TEXT}}]},
    {"anyOf": [{"properties": {"b": TEXT}}, {"properties": {"a": TEXT}}]},
    {"additionalProperties": TEXT, "required": ["a"]},
]


@pytest.mark.parametrize("schema", SPELLINGS, ids=json.dumps)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_string_however_it_is_spelt(tmp_path, schema, choice):
    tokenizer = write_chat(tmp_path, "qwen3-coder")
    turn = Chat(tokenizer).turn(ASK, tools=[tool("f", parameters=schema)], tool_choice=choice)
    text = "<tool_call>\n<function=f>\n<parameter=a>\n12\n</parameter>\n</function>\n</tool_call>"
    assert parse(turn, text).tool_calls[0].arguments == '{"a": "12"}'
    assert fits(turn.matcher(JsonGrammar(tokenizer, 300, [EOS])), [*tokenizer.encode(text), EOS])


@pytest.mark.parametrize("name", ["hermes", *TAGGED])
@pytest.mark.parametrize("model", [Order, Pet, Box, create_model("Nothing", __config__={"extra": "forbid"})])
def test_forced_calls_fit_pydantic_models(tmp_path, name, model):
    tools = [tool("f", parameters=TypeAdapter(model).json_schema())]
    for reply in replies(write_chat(tmp_path, name), tools=tools, tool_choice=tool("f")):
        TypeAdapter(model).validate_json(reply.tool_calls[0].arguments)


def test_k3_under_a_grammar(tmp_path):
    tokenizer = write_chat(tmp_path, "kimi-k3")
    say = {"properties": {"text": TEXT}, "required": ["text"]}
    tools = [tool("add"), tool("say", parameters=say, strict=True)]
    matcher = (
        Chat(tokenizer).turn(ASK, tools=tools).matcher(JsonGrammar(tokenizer, 600, [tokenizer.eos_token_id]))
    )
    assert fits(matcher, [*tokenizer.encode(K3_REPLY), tokenizer.eos_token_id])
    either = replies(tokenizer, 12, tools=tools, response_format={"type": "json_object"})
    assert {bool(reply.tool_calls) for reply in either} == {False, True}
    for reply in either:
        assert all(
            isinstance(json.loads(text), dict)
            for text in [c.arguments for c in reply.tool_calls] or [reply.content]
        )


def optional(count):
    return {"type": "object", "properties": {f"f{i}": TEXT for i in range(count)}}


def test_the_widest_schema_is_served(grammar):
    value = {"f0": "a", "f7": "b", f"f{MAX_PROPERTIES - 1}": "c"}
    assert fits(grammar.matcher(optional(MAX_PROPERTIES)), [*json.dumps(value).encode(), EOS])
    with pytest.raises(Error, match=f"more than {MAX_PROPERTIES} properties"):
        grammar.matcher(optional(MAX_PROPERTIES + 1))


def test_many_optional_models(tmp_path, grammar):
    inner = [create_model(f"Inner{i}", cat=(Cat | None, None)) for i in range(100)]
    schema = create_model(
        "Wide", **{f"f{i}": (model | None, None) for i, model in enumerate(inner)}
    ).model_json_schema()
    assert fits(grammar.matcher(schema), [*b'{"f99": {"cat": {}}}', EOS])
    tokenizer = write_chat(tmp_path, "glm")
    turn = Chat(tokenizer).turn(ASK, tools=[tool("f", parameters=schema)], tool_choice="required")
    text = '<tool_call>f<arg_key>f99</arg_key><arg_value>{"cat": {}}</arg_value></tool_call>'
    assert fits(turn.matcher(JsonGrammar(tokenizer, 300, [EOS])), [*tokenizer.encode(text), EOS])


def test_alternatives_that_multiply(tmp_path):
    """2**40 of them: arguments are still typed, by their own spelling."""
    schema = {
        "allOf": [{"anyOf": [{"properties": {f"{i}{side}": TEXT}} for side in "ab"]} for i in range(40)]
    }
    turn = Chat(write_chat(tmp_path, "glm")).turn(ASK, tools=[tool("f", parameters=schema)])
    text = "<tool_call>f<arg_key>0a</arg_key><arg_value>x</arg_value></tool_call>"
    assert parse(turn, text).tool_calls[0].arguments == '{"0a": "x"}'


def test_a_long_cycle_of_references(grammar):
    ring = {str(i): {"items": {"$ref": f"#/$defs/{(i + 1) % 200}"}} for i in range(200)}
    with pytest.raises(Error, match="references could nest"):
        grammar.matcher({"$ref": "#/$defs/0", "$defs": ring})


def test_keys_come_in_the_schemas_order(grammar):
    """The manual says so."""
    assert fits(grammar.matcher(optional(2)), b'{"f0": "", "f1": ""}')
    assert not fits(grammar.matcher(optional(2)), b'{"f1": "", "f0": ""}')


CONSTRAINTS = [
    (Constraint(regex=r'^[a-c]{2}/\d"$'), r'[a-c]{2}/\d"'),
    (Constraint(choice=["a", "ab", 'é"']), 'a|ab|é"'),
    (Constraint(grammar='root ::= "(" item ")"\nitem ::= [0-9] | "x" [yz]'), r"\(([0-9]|x[yz])\)"),
    (Constraint(grammar='?start: N ("," N)?\nN: /[0-9]/'), "[0-9](,[0-9])?"),
]


@pytest.mark.parametrize(("constraint", "pattern"), CONSTRAINTS)
def test_other_constraints(tokenizer, grammar, constraint, pattern):
    matcher = grammar.matcher(constraint)
    texts = {tokenizer.decode(walk(matcher.fork(), tokenizer, [EOS], seed)) for seed in range(10)}
    assert len(texts) > 1
    assert all(re.fullmatch(pattern, text) for text in texts)


@pytest.mark.parametrize("name", REPLIES)
def test_reasoning_is_free_of_them(tmp_path, name):
    tokenizer, thoughts = write_chat(tmp_path, name), []
    for constraint, pattern in CONSTRAINTS:
        for reply in replies(tokenizer, 3, constraint=constraint, template_variables={"opening": "<think>"}):
            assert re.fullmatch(pattern, reply.content)
            thoughts.append(reply.reasoning)
    assert any(thoughts)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"regex": 3}, "takes text"),
        ({"regex": "(?=a)"}, "regex"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": "a" * 200_001}, "limit"),
        ({"choice": "ab"}, "list"),
        ({"choice": ["\ud800"]}, "takes text"),
        ({"grammar": "root ::= ("}, "GBNF"),
        ({"grammar": "start: absent"}, "absent"),
        ({"grammar": 'start: %json {"not": {}}'}, "'not'"),
        ({"grammar": "start: " + '("a")' * (MAX_BRACKETS + 1)}, "limit"),
    ],
)
def test_bad_constraints(grammar, fields, message):
    with pytest.raises(Error, match=message):
        grammar.matcher(Constraint(**fields))


@pytest.mark.parametrize("name", ["r", "T"])
@pytest.mark.parametrize("depth", [2, 25])
def test_the_deepest_grammar_fits_a_small_stack(grammar, name, depth):
    count = min(MAX_RULES - 2, MAX_BRACKETS // depth)
    opening, closing = '("b" | "a" ' * depth, ")?" * depth
    rules = "".join(f'{name}{i}: "c" | "a" {opening}{name}{i + 1}{closing}\n' for i in range(count))
    constraint, results = Constraint(grammar=f'start: {name}0\n{rules}{name}{count}: "c"'), []
    before = threading.stack_size(2 << 20)
    thread = threading.Thread(target=lambda: results.append(fits(grammar.matcher(constraint), b"ab")))
    thread.start()
    threading.stack_size(before)
    thread.join()
    assert results == [True]
