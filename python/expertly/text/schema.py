"""JSON schemas, checked before llguidance sees them: it passes over keywords that it does not know."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from expertly.errors import Error

MAX_CHARACTERS = 200_000
MAX_DEPTH = 32
MAX_SUBSCHEMAS = 4000
# llguidance follows references by recursion. This many levels fit a stack of 2 MiB.
MAX_REFERENCE_DEPTH = 256

_SUBSCHEMAS = {"items", "additionalItems", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_NAMED_SUBSCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_CONSTRAINTS = {
    *("$ref", "type", "const", "enum", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_ANNOTATIONS = {
    *("$schema", "$id", "$anchor", "$comment", "title", "description", "default", "example", "examples"),
    *("deprecated", "readOnly", "writeOnly", "contentMediaType", "contentEncoding", "discriminator"),
}
# Whitespace is bounded, or a model that has lost its way fills its token limit with it.
_LAYOUT = {"whitespace_pattern": r"[ \t\n]{1,40}"}


def schema_rule(schema: Mapping[str, Any] | None) -> str:
    """The Lark expression for the texts that fit `schema`, or for any object."""
    if schema is None:
        schema = {"type": "object"}
    if not isinstance(schema, Mapping):
        raise Error(f"the JSON schema must be an object, not {schema!r:.80}")
    checker = _Checker()
    checked = checker.constraints(schema, "#", 1)
    checker.check_references()
    try:
        text = json.dumps(checked | {"x-guidance": _LAYOUT}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"the JSON schema is not JSON: {error}") from None
    if len(text) > MAX_CHARACTERS:
        raise Error(f"the JSON schema has {len(text)} characters, and the limit is {MAX_CHARACTERS}")
    return f"%json {text}"


class _Checker:
    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._references: dict[str, int] = {}  # with the depth of each one's deepest use

    def constraints(self, schema: Any, path: str, depth: int) -> Any:
        """`schema` less its annotations. Under an old `$schema`, llguidance would skip newer keywords."""
        self._paths.add(path)
        if depth > MAX_DEPTH:
            raise Error(f"the JSON schema is nested more than {MAX_DEPTH} deep, at {path:.200}")
        if len(self._paths) > MAX_SUBSCHEMAS:
            raise Error(f"the JSON schema has more than {MAX_SUBSCHEMAS} parts")
        if isinstance(schema, bool):
            return schema
        return {
            key: self._keyword(key, value, path, depth)
            for key, value in _object(schema, path).items()
            if not is_annotation(key)
        }

    def check_references(self) -> None:
        for reference in self._references:
            if unquote(reference) not in self._paths:
                raise Error(f"the JSON schema refers to {reference!r:.200}, which is not a path within it")
        if (depth := sum(self._references.values())) > MAX_REFERENCE_DEPTH:
            raise Error(
                f"the JSON schema's references could nest {depth} deep; the limit is {MAX_REFERENCE_DEPTH}"
            )

    def _keyword(self, key: str, value: Any, parent: str, depth: int) -> Any:
        path = f"{parent}/{key}"
        if key in _SUBSCHEMAS and isinstance(value, list | tuple):
            return [self.constraints(item, f"{path}/{i}", depth + 1) for i, item in enumerate(value)]
        if key in _SUBSCHEMAS:
            return self.constraints(value, path, depth + 1)
        if key in _NAMED_SUBSCHEMAS:
            return {
                name: self.constraints(item, f"{path}/{_escaped(name)}", depth + 1)
                for name, item in _object(value, path).items()
            }
        if key not in _CONSTRAINTS:
            raise Error(f"the JSON schema has {key!r:.80} at {parent:.200}, which cannot be enforced")
        if key == "$ref":
            self._references[str(value)] = max(depth, self._references.get(str(value), 0))
        return value


def _object(value: Any, path: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise Error(f"the JSON schema needs an object at {path:.200}, not {value!r:.80}")
    return value


def _escaped(name: object) -> str:
    return str(name).replace("~", "~0").replace("/", "~1")


def is_annotation(key: object) -> bool:
    return key in _ANNOTATIONS or (isinstance(key, str) and key.startswith("x-") and key != "x-guidance")
