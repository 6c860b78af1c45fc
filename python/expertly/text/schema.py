"""JSON schemas, checked before llguidance sees them: it passes over keywords that it does not know."""

import json
from collections.abc import Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from expertly.errors import Error
from expertly.text.shapes import Shapes

MAX_CHARACTERS = 200_000
MAX_DEPTH = 32
MAX_SUBSCHEMAS = 4000
MAX_PROPERTIES = 2000  # Where any of them may come next, one mask takes time for each.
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
# Pydantic's and OpenAPI's formats that any value of the type fits.
_UNCHECKED_FORMATS = ("path", "file-path", "directory-path", "password", "binary", "float", "double")
# Whitespace is bounded, or a model that has lost its way fills its token limit with it.
_LAYOUT: dict[str, Any] = {"whitespace_pattern": r"[ \t\n]{1,40}"}


def schema_rule(schema: Mapping[str, Any] | None) -> str:
    """The Lark expression for the texts that fit `schema`, or for any object."""
    checker = _Checker({"type": "object"} if schema is None else schema)
    # llguidance cannot see through references that the branches of a `oneOf` exclude each other.
    options = _LAYOUT | {"coerce_one_of": checker.exclusive}
    try:
        text = json.dumps(checker.schema | {"x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"the JSON schema is not JSON: {error}") from None
    if len(text) > MAX_CHARACTERS:
        raise Error(f"the JSON schema has {len(text)} characters, and the limit is {MAX_CHARACTERS}")
    return f"%json {text}"


def checked_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """`schema` as it is enforced."""
    return _Checker(schema).schema


class _Checker:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        if not isinstance(schema, Mapping):
            raise Error(f"the JSON schema must be an object, not {schema!r:.80}")
        self._depths: dict[str, int] = {}  # of each path
        self._references: dict[str, dict[str, Any]] = {}  # the parts that have one, by path
        self._anchors: dict[str, str] = {}  # the paths that have another name
        self._unions: list[dict[str, Any]] = []
        self._properties = 0
        self.schema: dict[str, Any] = self._constraints(schema, "#", 1)
        self._check_references()
        self.exclusive = self._require_tags()

    def _constraints(self, schema: Any, path: str, depth: int) -> Any:
        """`schema` less its annotations. Under an old `$schema`, llguidance would skip newer keywords."""
        self._depths[path] = depth
        if depth > MAX_DEPTH:
            raise Error(f"the JSON schema is nested more than {MAX_DEPTH} deep, at {path:.200}")
        if len(self._depths) > MAX_SUBSCHEMAS:
            raise Error(f"the JSON schema has more than {MAX_SUBSCHEMAS} parts")
        if isinstance(schema, bool):
            return schema
        checked = {
            key: self._keyword(key, value, path, depth)
            for key, value in _object(schema, path).items()
            if not is_annotation(key) and not _asks_nothing(key, value)
        }
        if schema.get("nullable") is True and isinstance(checked.get("type"), str):  # OpenAPI's spelling
            checked["type"] = [checked["type"], "null"]
        if "$anchor" in schema:
            self._anchors[f"#{schema['$anchor']}"] = path
        if "$ref" in checked:
            self._references[path] = checked
        if "oneOf" in checked:
            self._unions.append(checked)
        return checked

    def _keyword(self, key: str, value: Any, parent: str, depth: int) -> Any:
        path = f"{parent}/{key}"
        if key in _SUBSCHEMAS and isinstance(value, list | tuple):
            return [self._constraints(item, f"{path}/{i}", depth + 1) for i, item in enumerate(value)]
        if key in _SUBSCHEMAS:
            return self._constraints(value, path, depth + 1)
        if key in _NAMED_SUBSCHEMAS:
            self._properties += len(_object(value, path)) if key == "properties" else 0
            if self._properties > MAX_PROPERTIES:
                raise Error(f"the JSON schema has more than {MAX_PROPERTIES} properties")
            return {
                name: self._constraints(item, f"{path}/{_escaped(name)}", depth + 1)
                for name, item in _object(value, path).items()
            }
        if key not in _CONSTRAINTS:
            raise Error(f"the JSON schema has {key!r:.80} at {parent:.200}, which cannot be enforced")
        return value

    def _check_references(self) -> None:
        targets = {}
        for path, part in self._references.items():
            part["$ref"] = reference = self._anchors.get(str(part["$ref"]), part["$ref"])
            targets[path] = unquote(str(reference))
            if targets[path] not in self._depths:
                raise Error(f"the JSON schema refers to {reference!r:.200}, which is not a path within it")
        if (depth := _reference_depth(targets, self._depths)) > MAX_REFERENCE_DEPTH:
            raise Error(
                f"the JSON schema's references could nest {depth} deep; the limit is {MAX_REFERENCE_DEPTH}"
            )

    def _require_tags(self) -> bool:
        """Whether each `oneOf` now means `anyOf`. For that, even a tag with a default must be written."""
        shapes = Shapes(self.schema)
        found = [shapes.tell_apart(union) for union in self._unions]
        for part, tag in (each for tags in found for each in tags or ()):
            if isinstance(required := part.get("required", []), list | tuple) and tag not in required:
                part["required"] = [*required, tag]
        return None not in found


def _reference_depth(targets: dict[str, str], depths: dict[str, int]) -> int:
    """At least as deep as following references can go, if none is followed twice on the way."""
    steps: dict[str, dict[str, int]] = {path: {} for path in ("#", *targets.values())}
    for path, target in targets.items():
        holder = path
        while holder:  # A reference is met from any part that holds it, but not from outside a definition.
            if holder in steps and holder != target:
                steps[holder][target] = max(steps[holder].get(target, 0), depths[path] - depths[holder] + 1)
            holder = holder.rpartition("/")[0]
            if holder.endswith(("/$defs", "/definitions")) and holder not in depths:
                break
    order = TopologicalSorter(steps)
    with suppress(CycleError):
        order.prepare()
    heights: dict[str, int] = {}
    while ready := order.get_ready():
        for path in ready:
            heights[path] = max((step + heights[target] for target, step in steps[path].items()), default=0)
        order.done(*ready)
    # The rest lead into cycles, and one way could pass them all.
    return max(heights.values(), default=0) + sum(max(steps[p].values()) for p in steps if p not in heights)


def _asks_nothing(key: str, value: object) -> bool:
    return (
        key == "nullable"
        or (key == "uniqueItems" and value is False)
        or (key == "propertyNames" and value == {"type": "string"})
        or (key == "format" and value in _UNCHECKED_FORMATS)
    )


def _object(value: Any, path: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise Error(f"the JSON schema needs an object at {path:.200}, not {value!r:.80}")
    return value


def _escaped(name: object) -> str:
    return str(name).replace("~", "~0").replace("/", "~1")


def is_annotation(key: object) -> bool:
    return key in _ANNOTATIONS or (isinstance(key, str) and key.startswith("x-") and key != "x-guidance")
