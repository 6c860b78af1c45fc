"""Qwen3-Coder: <tool_call><function=f><parameter=x>value</parameter></function></tool_call>.

A string is written bare, so only the tool's schema can tell 12 from "12".
"""

import json
from collections.abc import Mapping
from typing import Any

from expertly.errors import Error
from expertly.text.dialects.base import Expected, Schema
from expertly.text.dialects.hermes import END, Hermes
from expertly.text.messages import TOOL_NAME
from expertly.text.reply import Writer
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps
from expertly.text.schema import is_annotation

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
_VALUE_ENDS = (f"\n{END_PARAMETER}", END_PARAMETER)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the template writes earlier calls
_TYPES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class QwenCoder(Hermes):
    name = "qwen3-coder"
    signs = (FUNCTION, PARAMETER)

    def read_calls(self, scanner: Scanner, writer: Writer, expected: Expected, opener: str) -> Steps[bool]:
        name = yield from scanner.attempt(_read_tag(scanner, FUNCTION))
        if not name:
            return False
        writer.begin_call(name)
        writer.arguments("{")
        properties, separator = _properties(expected.tools.get(name, {})), ""
        while key := (yield from scanner.attempt(_read_tag(scanner, PARAMETER))):
            writer.arguments(f"{separator}{_dump(key)}: ")
            separator = ", "
            yield from scanner.skip_newline()
            if not (
                yield from _read_value(scanner, writer, properties.get(key), name in expected.enforced_tools)
            ):
                return True
        # A call that was cut off must not look whole.
        if (yield from scanner.skip(END_FUNCTION)) | (yield from scanner.skip(END)):
            writer.arguments("}")
        return True

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        if enforced:
            parameters = _parameters_grammar(rules, name, schema)
        else:
            parameters = rf'("{PARAMETER}" /[^<>\n]{{1,128}}/ ">" {rules.until(END_PARAMETER)} "\n")*'
        return rf'"{FUNCTION}{name}>\n" {parameters} "{END_FUNCTION}"'


def _read_tag(scanner: Scanner, opening: str) -> Steps[str | None]:
    if not (yield from scanner.skip(opening)):
        return None
    text, marker = yield from scanner.read((">", "<", "\n"))
    return text if marker == ">" and (opening == PARAMETER or TOOL_NAME.fullmatch(text)) else None


def _read_value(scanner: Scanner, writer: Writer, schema: Any, enforced: bool) -> Steps[bool]:
    """Returns whether the value is whole."""
    if _is_bare(schema):
        writer.arguments('"')
        if whole := (yield from scanner.until(_VALUE_ENDS, lambda text: writer.arguments(_dump(text)[1:-1]))):
            writer.arguments('"')
        return bool(whole)
    parts: list[str] = []
    if enforced:
        yield from scanner.json(_VALUE_ENDS, parts.append)
    whole = yield from scanner.until(_VALUE_ENDS, parts.append)
    text = "".join(parts)
    writer.arguments(text.strip() if enforced else _as_json(text, schema))
    return bool(whole)


def _as_json(text: str, schema: Any) -> str:
    source = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(source)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return _dump(text)
    types = _types(schema)
    if "number" in types:
        types.add("integer")
    return _dump(text) if "string" in types and _TYPES.get(type(value)) not in types else source


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    named, choices = schema.get("type"), schema.get("anyOf", schema.get("oneOf"))
    types = set(map(str, named if isinstance(named, list) else [named]))
    return types.union(*map(_types, choices if isinstance(choices, list) else ()))


def _is_bare(schema: Any) -> bool:
    """Under a grammar, any other string is quoted, which lets its schema be enforced."""
    if not isinstance(schema, Mapping) or schema.get("type") != "string":
        return False
    choices = schema.get("enum", [""])
    return (
        all(key in ("type", "enum") or is_annotation(key) for key in schema)
        and isinstance(choices, list)
        and {isinstance(choice, str) and END_PARAMETER not in choice for choice in choices} == {True}
    )


def _properties(schema: Schema) -> Mapping[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _parameters_grammar(rules: Rules, name: str, schema: Schema) -> str:
    rules.check(schema)
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    known = ("type", "properties", "required", "additionalProperties", *definitions)
    if others := [key for key in schema if key not in known and not is_annotation(key)]:
        raise Error(f"tool {name!r} has {others[0]!r} around its parameters, which this model cannot enforce")
    required, properties = schema.get("required", []), dict(_properties(schema))
    for key in required:
        properties.setdefault(key, schema.get("additionalProperties", True))
    parameters = []
    for key, value in properties.items():
        if not key or set(key) & set("<>\n") or '"$ref": "#"' in _dump(value):
            raise Error(f"tool {name!r} has a parameter, {key!r:.80}, which this model cannot enforce")
        ending = rules.literal(_VALUE_ENDS[0])
        if not _is_bare(value):
            needed = definitions if "$ref" in _dump(value) else {}
            body = f"{rules.json({'allOf': [value], **needed})} {ending}"
        elif "enum" in value:
            body = rules.either(rules.literal(choice + _VALUE_ENDS[0]) for choice in value["enum"])
        else:
            body = rules.until(END_PARAMETER)
        opening = rules.literal(f"{PARAMETER}{key}>\n")
        parameters.append(rf'({opening} {body} "\n")' + ("" if key in required else "?"))
    return " ".join(parameters)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
