"""Gemma 4's notation for values. It is JSON with bare keys, and with raw strings between two QUOTEs.

The reader also takes JSON itself, so the grammar falls back on that for what it cannot enforce otherwise.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from expertly.text.dialects.values import dump, literal_as_json
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Sink, Steps
from expertly.text.shapes import ALL_TYPES, Case, Shapes

QUOTE = '<|"|>'

_KEY = "[A-Za-z0-9_$@.-]{1,128}"
_MAX_DEPTH, _MAX_PROPERTIES = 6, 100
_ANY_TYPE = {"type", "$defs", "definitions"}
# The keywords that the notation's grammar enforces, or that say nothing about the type.
_OF_OBJECTS, _OF_ARRAYS = {"properties", "required", "additionalProperties"}, {"items"}
_KNOWN = _ANY_TYPE | _OF_OBJECTS | _OF_ARRAYS | {"enum", "const"}


def read_object(scanner: Scanner, sink: Sink, markers: tuple[str, ...]) -> Steps[None]:
    """Give `sink` the JSON of an object whose brace has been read. A marker outside its strings ends it."""
    brackets, at_key = ["{"], True
    sink("{")
    while brackets:
        text, stop = yield from scanner.read((*markers, QUOTE, *'"{}[],', *(":" if at_key else "")))
        if text := text.strip():
            sink(dump(text) if at_key else literal_as_json(text) or dump(text))
        if stop is None or stop in markers:
            scanner.unread(stop or "")
            return
        if stop == QUOTE:
            sink('"')
            if (yield from scanner.until((QUOTE,), lambda part: sink(dump(part)[1:-1]))):
                sink('"')
        elif stop == '"':
            scanner.unread(stop)
            yield from scanner.json(markers, sink)
        else:
            sink(f"{stop} " if stop in ",:" else stop)
            if stop in "{[":
                brackets.append(stop)
            elif stop in "}]":
                brackets.pop()
            at_key = stop in "{," and brackets[-1] == "{"


class ValueGrammar:
    def __init__(self, rules: Rules, schema: Mapping[str, Any]) -> None:
        self._rules, self._schema, self._shapes = rules, schema, Shapes(schema)
        self._free: dict[int, str] = {}  # any value, by its depth

    def whole(self) -> str:
        return self._in_notation(self._schema, 0) or self._rules.json(self._schema)

    def _value(self, schemas: list[Any], depth: int) -> str:
        """One that fits all of these."""
        schemas = [schema for schema in schemas if schema not in (True, {})]
        if not schemas and depth in self._free:
            return self._free[depth]
        schema = {"allOf": schemas} if schemas else {}
        rule = self._in_notation(schema, depth) or self._rules.json(self._shapes.standalone(schema))
        return rule if schemas else self._free.setdefault(depth, rule)

    def _in_notation(self, schema: Mapping[str, Any], depth: int) -> str | None:
        cases = [case for case in self._shapes.cases(schema) if case.types]
        if not cases or depth > _MAX_DEPTH or not all(map(_is_plain, cases)):
            return None
        return self._rules.either(choice for case in cases for choice in self._choices(case, depth))

    def _choices(self, case: Case, depth: int) -> list[str]:
        rules, types = self._rules, case.types
        quote = rules.literal(QUOTE)
        if case.values is not None:
            return [
                f"{quote} {dump(value)} {quote}"
                if isinstance(value, str)
                else rules.literal(json.dumps(value))
                for value in case.values
            ]
        scalars = sorted(types & (ALL_TYPES - {"string", "array", "object"}))
        choices = [rules.json({"type": scalars})] if scalars else []
        if "string" in types:
            choices.append(f"{quote} {rules.until(QUOTE)}")
        if "array" in types:
            item = self._value([part["items"] for part in case.parts if "items" in part], depth + 1)
            choices.append(f'"[" ({item} ("," {item})*)? "]"')
        if "object" in types:
            choices.append(f'"{{" {self._members(case, depth + 1)} "}}"')
        return choices

    def _members(self, case: Case, depth: int) -> str:
        """In the order in which the model has seen them, which is the alphabet's."""
        keys = sorted({*case.properties, *case.required}, key=lambda key: (key.lower(), key))
        others = [part["additionalProperties"] for part in case.parts if "additionalProperties" in part]
        if not keys and False not in others:
            member = f'/{_KEY}/ ":" {self._value(others, depth)}'
            return f'({member} ("," {member})*)?'
        first, rest = ['""'], '""'  # the members from some key on, without and with a comma before them
        for key in reversed(keys):
            schemas, required = case.property_schemas(key), key in case.required
            if not required and not any(each.types for each in self._shapes.cases({"allOf": schemas})):
                continue
            member = f"{self._rules.literal(key, ':')} {self._value(schemas, depth)}"
            first = [f"{member} {rest}", *([] if required else first)]
            rest = self._rules.either([f'("," {member}){"" if required else "?"} {rest}'])
        return self._rules.either(first)


def _is_plain(case: Case) -> bool:
    keys = [*case.properties, *case.required]
    return (
        set(case.keywords) <= _KNOWN
        and all(isinstance(part.get("items", {}), Mapping) for part in case.parts)
        and len(keys) <= _MAX_PROPERTIES
        and all(re.fullmatch(_KEY, key) for key in keys)
        and not any(
            isinstance(value, list | dict) or (isinstance(value, str) and (not value or "<|" in value))
            for value in case.values or ()
        )
    )
