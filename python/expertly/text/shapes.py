"""What a JSON schema allows, however it is spelt: through references, `allOf`, `anyOf` and `oneOf`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
ALL_TYPES = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", dict: "object"}
_SCALARS = (str, int, float, type(None))
_MAX_DEPTH = 64
_UNKNOWN = {"too many alternatives": True}


def json_type(value: object) -> str:
    return _TYPES.get(type(value), "array")


@dataclass(frozen=True)
class Case:
    """One of a schema's alternatives: the values that fit all of `parts`, less their combiners."""

    parts: tuple[Mapping[str, Any], ...]
    weight: int = 1  # the cost of reading it

    @property
    def keywords(self) -> list[str]:
        return [key for part in self.parts for key in part if key not in COMBINERS]

    @property
    def types(self) -> frozenset[str]:
        if (values := self.values) is not None:
            return frozenset(map(json_type, values))
        return self._named_types

    @cached_property
    def values(self) -> list[Any] | None:
        """At least all that it allows, if it lists them."""
        lists = [[part["const"]] for part in self.parts if "const" in part]
        lists += [part["enum"] for part in self.parts if isinstance(part.get("enum"), list | tuple)]
        if not lists:
            return None
        types = self._named_types
        shared = set.intersection(*({v for v in values if isinstance(v, _SCALARS)} for values in lists))
        return [v for v in lists[0] if json_type(v) in types and (not isinstance(v, _SCALARS) or v in shared)]

    @property
    def properties(self) -> list[str]:
        return list(dict.fromkeys(key for part in self.parts for key in _mapping(part.get("properties"))))

    def names(self, key: str) -> bool:
        return any(key in _mapping(part.get("properties")) for part in self.parts)

    def property_schemas(self, key: str) -> list[Any]:
        """All that a property must fit, named or not."""
        schemas = (
            _mapping(part.get("properties")).get(key, part.get("additionalProperties", True))
            for part in self.parts
        )
        return [schema for schema in schemas if schema is not True] or [{}]

    @property
    def required(self) -> list[str]:
        return [key for part in self.parts for key in _items(part.get("required")) if isinstance(key, str)]

    @property
    def _named_types(self) -> frozenset[str]:
        types = ALL_TYPES
        for part in self.parts:
            if "type" in part:
                named = set(map(str, _items(part["type"]) or [part["type"]]))
                named |= {"integer"} if "number" in named else set()
                types &= named | ({"null"} if part.get("nullable") is True else set())
        return types


class Shapes:
    """Reads the parts of one schema. It never fails: what is malformed allows anything.

    So does what is read once `work` is spent, since alternatives can multiply without bound.
    """

    def __init__(self, root: Any, work: int = 400_000) -> None:
        self._root = root
        self._work = work

    @property
    def exhausted(self) -> bool:
        return self._work < 0

    @cached_property
    def _anchors(self) -> dict[str, Any]:
        parts = [self._root]
        for part in parts:
            parts += part.values() if isinstance(part, Mapping) else _items(part)
        return {f"#{part['$anchor']}": part for part in parts if "$anchor" in _mapping(part)}

    def cases(self, schema: Any, depth: int = 0) -> list[Case]:
        if not isinstance(schema, Mapping):
            return [] if schema is False else [Case(())]
        self._work -= (weight := _own_weight(schema))
        if self.exhausted or depth > _MAX_DEPTH:
            return [Case((_UNKNOWN,))]
        unions: list[Sequence[Any]] = [[part] for part in _items(schema.get("allOf"))]
        unions += [_items(schema[key]) for key in ("anyOf", "oneOf") if key in schema]
        unions += [[self.target(schema["$ref"])]] if "$ref" in schema else []
        cases = [Case((schema,), weight)]
        for union in unions:
            others = [case for branch in union for case in self.cases(branch, depth + 1)]
            self._work -= _weight(cases) * len(others) + _weight(others) * len(cases)
            if self.exhausted:
                return [Case((_UNKNOWN,))]
            cases = [Case(a.parts + b.parts, a.weight + b.weight) for a in cases for b in others]
        return cases

    def target(self, reference: object) -> Any:
        """What a reference points at, or None."""
        first, *steps = unquote(str(reference)).split("/")
        found = self._root if first == "#" else self._anchors.get(first)
        for step in steps:
            if isinstance(found, list | tuple):
                self._work -= len(found)
                found = {str(i): item for i, item in enumerate(found)}
            found = _mapping(found).get(step.replace("~1", "/").replace("~0", "~"))
        return found

    def standalone(self, part: Mapping[str, Any]) -> dict[str, Any]:
        """A part of the schema as a schema of its own, with copies of just what it refers to."""
        names: dict[str, str] = {}
        waiting: list[str] = []

        def copy(value: Any) -> Any:
            if not isinstance(value, Mapping):
                return list(map(copy, value)) if isinstance(value, list | tuple) else value
            result = {key: copy(item) for key, item in value.items()}
            if isinstance(reference := value.get("$ref"), str):
                if reference not in names:
                    names[reference] = str(len(names))
                    waiting.append(reference)
                result["$ref"] = f"#/$defs/{names[reference]}"
            return result

        schema, definitions = copy(part), {}
        while waiting:
            reference = waiting.pop()
            definitions[names[reference]] = copy(self.target(reference))
        return {"allOf": [schema], "$defs": definitions}

    def tell_apart(self, union: Mapping[str, Any]) -> list[tuple[Any, str]] | None:
        """What makes the branches of a `oneOf` exclude each other, or None if nothing is found.

        They may differ in type, in value, or in a tag: a property whose values differ. Then each
        part that names the tag is returned with it, for it must be required there.
        """
        branches = [self.cases(branch) for branch in _items(union["oneOf"])]
        cases = [(i, Case((union, *case.parts))) for i, branch in enumerate(branches) for case in branch]
        self._work -= len(cases) * _own_weight(union)
        if self.exhausted or not _disjoint(
            (i, case, kind) for i, case in cases for kind in case.types - {"object"}
        ):
            return None
        objects = [(i, case) for i, case in cases if "object" in case.types]
        if len({i for i, _ in objects}) < 2:
            return []
        for tag in objects[0][1].properties:
            if not self.exhausted and all(case.names(tag) for _, case in objects):
                schemas = [(i, {"allOf": case.property_schemas(tag)}) for i, case in objects]
                tags = [(i, case) for i, schema in schemas for case in self.cases(schema)]
                if _disjoint((i, case, kind) for i, case in tags for kind in case.types):
                    parts = (part for _, case in objects for part in case.parts)
                    return [(part, tag) for part in parts if tag in _mapping(part.get("properties"))]
        return None


def _disjoint(claims: Iterable[tuple[int, Case, str]]) -> bool:
    """Whether no two branches share a value, given each one's cases and their types."""
    owners: dict[object, set[int]] = {}  # of each type, and of each listed value
    unlisted = set()
    for branch, case, kind in claims:
        family = "number" if kind == "integer" else kind
        owners.setdefault(family, set()).add(branch)
        if (values := case.values) is None or kind in ("array", "object"):
            unlisted.add(family)
            continue
        for value in values:
            if json_type(value) == kind:
                owners.setdefault((family, value), set()).add(branch)
    return all(len(some) == 1 for key, some in owners.items() if isinstance(key, tuple) or key in unlisted)


def _own_weight(schema: Mapping[str, Any]) -> int:
    return 1 + (len(_items(schema.get("enum"))) + len(_mapping(schema.get("properties")))) // 16


def _weight(cases: list[Case]) -> int:
    return sum(case.weight for case in cases)


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _items(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()
