"""Token masks for JSON, judged by the jsonschema package."""

import json
import sys

import jsonschema
import numpy as np
import pytest
from grammar_walks import allowed, fits, walk
from tiny_tokenizers import (
    END_OF_TURN,
    EOS,
    write_byte_tokenizer,
    write_kimi_tokenizer,
    write_sentencepiece_tokenizer,
)

from expertly.errors import Error
from expertly.text import load_tokenizer
from expertly.text.grammar import JsonGrammar
from expertly.text.schema import MAX_REFERENCE_DEPTH

VOCAB = 601  # more than any of the tokenizers, and not a whole number of words
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5, "description": "é"},
        "age": {"type": "integer", "minimum": 3, "exclusiveMaximum": 120},
        "not": {"type": "array", "items": {"enum": ["a b", "😀", "[EOS]<|eos|></s>", None]}, "maxItems": 3},
    },
    "required": ["name", "not"],
    "additionalProperties": False,
}
TREE = {
    "$defs": {"node": {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/node"}}]}},
    "$ref": "#/$defs/node",
}
SCHEMAS = [None, PERSON, TREE, {"type": "string", "pattern": "^[a-c]{2}-[0-9]+$"}, {"type": "number"}]


def chain(length, link=lambda reference: reference):
    steps = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length - 1)}
    return {"$ref": "#/$defs/0", "$defs": steps | {str(length - 1): {"type": "null"}}}


def nest(schema, depth):
    return nest({"items": schema}, depth - 1) if depth else schema


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(write_byte_tokenizer(tmp_path_factory.mktemp("bytes")))


@pytest.fixture(scope="module")
def grammar(tokenizer):
    return JsonGrammar(tokenizer, VOCAB, [EOS, END_OF_TURN])


@pytest.mark.parametrize("write", [write_byte_tokenizer, write_sentencepiece_tokenizer, write_kimi_tokenizer])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_random_walks_fit_the_schema(tmp_path, write, schema):
    tokenizer = load_tokenizer(write(tmp_path))
    ends = [tokenizer.eos_token_id]
    grammar, texts = JsonGrammar(tokenizer, VOCAB, ends), set()
    for seed in range(10):
        tokens = walk(grammar.matcher(schema), tokenizer, ends, seed)
        assert all(map(tokenizer.token_bytes, tokens))
        assert set(tokens).isdisjoint(tokenizer.markers.values())
        texts.add(text := b"".join(map(tokenizer.token_bytes, tokens)).decode())
        jsonschema.validate(json.loads(text), schema or {"type": "object"})
    assert len(texts) > 1


@pytest.mark.parametrize("layout", [{}, {"indent": 4}, {"separators": (",", ":")}])
def test_usual_layouts_are_allowed(grammar, layout):
    matcher = grammar.matcher(PERSON)
    assert fits(matcher, json.dumps({"name": "é\n", "not": ["😀"]}, ensure_ascii=False, **layout).encode())
    assert (matcher.mask().dtype, matcher.mask().shape) == (np.int32, (19,))
    assert allowed(matcher).tolist() == [EOS, END_OF_TURN]


def test_whitespace_is_bounded(grammar):
    assert not fits(grammar.matcher(None), b"{" + b" " * 50)


def test_an_old_draft_hides_no_keyword(grammar):
    matcher = grammar.matcher({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1})
    assert allowed(matcher).tolist() == list(b"1")


@pytest.mark.parametrize("token", [ord("["), EOS, VOCAB - 1, VOCAB, -1])
def test_a_token_outside_the_mask(grammar, token):
    with pytest.raises(Error, match=f"token {token} "):
        grammar.matcher(None).accept(token)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("object", "must be an object"),
        ({"type": "strng"}, "strng"),
        ({"properties": {"a": {"maxlength": 3}}}, "'maxlength' at #/properties/a"),
        ({"properties": []}, "#/properties"),
        ({"anyOf": [3]}, "#/anyOf/0"),
        ({"uniqueItems": True}, "uniqueItems"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "string", "pattern": "(?=a)"}, "regex"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 1}]}, "oneOf"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"const": float("nan")}, "not JSON"),
        ({"enum": list(range(50_000))}, "characters"),
        (nest({}, 40), "nested"),
        (chain(100, lambda reference: nest(reference, 25)), "references could nest"),
        ({"$ref": "#/const", "const": {}}, "#/const"),
        ({"prefixItems": [{}] * 5000}, "parts"),
    ],
)
def test_bad_schemas(grammar, schema, message):
    with pytest.raises(Error, match=message):
        grammar.matcher(schema)


def test_the_longest_chain_of_references(grammar):
    assert fits(grammar.matcher(chain(MAX_REFERENCE_DEPTH // 2)), b"null")


@pytest.mark.parametrize("ends", [[], [VOCAB]])
def test_bad_end_tokens(tokenizer, ends):
    with pytest.raises(Error, match="end tokens"):
        JsonGrammar(tokenizer, VOCAB, ends)


def test_the_missing_extra(tokenizer, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(Error, match=r"expertly\[json\]"):
        JsonGrammar(tokenizer, VOCAB, [EOS])
