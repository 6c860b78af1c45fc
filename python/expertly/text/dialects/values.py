"""The type of an argument that is written bare."""

import ast
import json
from functools import cached_property
from typing import Any

from expertly.text.reply import strict_json
from expertly.text.schema import is_annotation
from expertly.text.shapes import Case, Shapes, json_type

_PLAIN = ("type", "enum", "const", "nullable")


class Value:
    """What a parameter may be, in any of a tool's alternative objects. Only that can tell 12 from "12"."""

    def __init__(self, shapes: Shapes, objects: list[Case], key: str, end_value: str) -> None:
        naming = [case for case in objects if case.names(key)] or objects
        self.schema = {"anyOf": [{"allOf": case.property_schemas(key)} for case in naming]}
        self._cases = [case for case in shapes.cases(self.schema) if case.types]
        self._end_value = end_value
        self.types = frozenset[str]().union(*(case.types for case in self._cases))

    @cached_property
    def choices(self) -> list[str] | None:
        """The bare texts that it may be, unless it may be any."""
        choices = []
        for case in self._cases:
            if case.values is None and "string" in case.types:
                return None
            choices += ["null" if value is None else value for value in case.values or [None]]
        return choices

    @cached_property
    def bare(self) -> bool:
        """Whether a grammar can hold it unquoted: it is any string or one of some, or perhaps null."""
        return (
            self.types - {"null"} == {"string"}
            and all(key in _PLAIN or is_annotation(key) for case in self._cases for key in case.keywords)
            and not any(self._end_value in choice for choice in self._strings)
        )

    @cached_property
    def _strings(self) -> list[str]:
        return [value for case in self._cases for value in case.values or () if isinstance(value, str)]

    def as_json(self, text: str, never_string: bool) -> str:
        source = text.strip()
        if not _is_json(source):
            source = "" if self.bare else _from_python(source)
        if not source or text in self._strings:
            return dump(text)
        kind = json_type(json.loads(source))
        if never_string or "string" not in self.types or (kind != "string" and kind in self.types):
            return source
        return dump(text)


def literal_as_json(text: str) -> str:
    """Empty unless it is a value in JSON's spelling or in Python's."""
    return text if _is_json(text) else _from_python(text)


def _is_json(text: str) -> bool:
    try:
        strict_json(text)
    except ValueError:
        return False
    return True


def _from_python(text: str) -> str:
    """Some templates show earlier calls in Python's spelling, and their models follow it."""
    if text.startswith(("[", "{")) or text in ("True", "False", "None"):
        try:
            if _is_json(source := dump(ast.literal_eval(text))):
                return source
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            pass
    return ""


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
