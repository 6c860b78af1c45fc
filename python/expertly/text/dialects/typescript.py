"""Tools as TypeScript declarations, in the layout that Kimi K2.5 was trained on."""

import json
from collections.abc import Mapping
from typing import Any

from expertly.text.messages import Message

_INDENT = "  "
_IN_A_UNION = {
    **{name: name for name in ("string", "number", "boolean", "null")},
    **{"integer": "number", "object": "{}", "array": "Array<any>"},
}
_NOTED = {
    "string": ("maxLength", "minLength", "pattern"),
    "array": ("maxItems", "minItems"),
    **dict.fromkeys(("number", "integer"), ("maximum", "minimum")),
}


def sorted_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: sorted_keys(value[key]) for key in sorted(value, key=str)}
    return list(map(sorted_keys, value)) if isinstance(value, list | tuple) else value


def declarations(tools: list[Message]) -> str | None:
    """Takes tools with sorted keys. None if a schema has no such form: the template then shows JSON."""
    try:
        functions = "\n".join(_Function(tool["function"]).text for tool in tools)
    except (KeyError, TypeError, AttributeError):
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"


class _Function:
    def __init__(self, function: Mapping[str, Any]) -> None:
        root = function.get("parameters") or {}
        self._definitions = root.get("$defs") or {}
        self._recursive = False
        argument, lines = self._object(root, ""), []
        if self._recursive:
            fields = [self._field(root, name, _INDENT) for name in root.get("properties", ())]
            argument, lines = "parameters", [f"interface parameters {_braced(fields, '')}"]
        for name, schema in self._definitions.items():
            lines.append(
                f"{_comment(schema.get('description'), '')}interface {name} {self._type(schema, '')}"
            )
        lines.append(
            f"{_comment(function.get('description'), '')}type {function['name']} = (_: {argument}) => any;"
        )
        self.text = "\n".join(lines)

    def _type(self, schema: Any, indent: str) -> str:
        match schema:
            case False:
                return "null"
            case {"$ref": "#"}:
                self._recursive = True
                return "parameters"
            case {"$ref": reference}:
                if (name := reference.removeprefix("#/$defs/")) not in self._definitions:
                    raise KeyError(reference)
                return str(name)
            case {"anyOf": branches}:
                return " | ".join(self._type(branch, indent) for branch in branches)
            case {"enum": values}:
                return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)
            case {"type": [*names]}:
                return " | ".join(_IN_A_UNION[name] for name in names)
            case {"type": "object"}:
                return self._object(schema, indent)
            case {"type": "array"}:
                item, inner = schema.get("items") or {}, indent + _INDENT
                if notes := _notes(item, inner):
                    return f"Array<\n{notes}{inner}{self._type(item, inner)}\n{indent}>"
                return f"Array<{self._type(item, indent)}>"
        if schema in (True, {}):
            return "any"
        return "number" if schema["type"] == "integer" else str(schema["type"])

    def _object(self, schema: Mapping[str, Any], indent: str) -> str:
        inner = indent + _INDENT
        names = sorted(schema.get("properties", ()), key=lambda name: name not in schema.get("required", ()))
        fields = [self._field(schema, name, inner) for name in names]
        if (others := schema.get("additionalProperties")) is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braced(fields, indent)

    def _field(self, holder: Mapping[str, Any], name: str, indent: str) -> str:
        schema = holder["properties"][name]
        notes = _notes(schema, indent)
        if isinstance(schema, Mapping) and (default := schema.get("default")) is not None:
            shown = (
                repr(default) if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
            )
            notes += f"{indent}// Default: {shown}\n"
        mark = "" if name in holder.get("required", ()) else "?"
        return f"{notes}{indent}{name}{mark}: {self._type(schema, indent)}"


def _braced(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _notes(schema: Any, indent: str) -> str:
    if not isinstance(schema, Mapping):
        return ""
    plain = not {"$ref", "anyOf", "enum"} & set(schema)
    keys = _NOTED.get(str(schema.get("type")), ()) if plain else ()
    limits = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _comment(schema.get("description"), indent) + (f"{indent}// {limits}\n" if limits else "")


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""
