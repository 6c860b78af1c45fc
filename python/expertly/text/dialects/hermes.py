"""Qwen3, and others that follow Hermes: <tool_call>{"name": "f", "arguments": {...}}</tool_call>."""

import json
from collections.abc import Container
from typing import Any

from expertly.text.dialects.base import Dialect, Expected, Schema
from expertly.text.reply import Writer, strict_json
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps

BEGIN, END = "<tool_call>", "</tool_call>"


class Hermes(Dialect):
    name = "hermes"
    signs = (BEGIN, '"arguments')
    openers = (BEGIN,)
    other_markers = (END,)

    def read_calls(self, scanner: Scanner, writer: Writer, expected: Expected, opener: str) -> Steps[bool]:
        if called := (yield from read_json_call(scanner, writer, "", (BEGIN, END))):
            yield from scanner.skip(END)
        return called

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        return json_call_grammar(rules, name, schema if enforced else None)

    def calls_grammar(self, rules: Rules, call: str, parallel: bool, opener: str) -> str:
        body = rf'"\n" {call} "\n" {rules.literal(END)}'
        return rf'{body} ("\n" {rules.literal(BEGIN)} {body})*' if parallel else body


def json_call_grammar(rules: Rules, name: str, schema: Schema | None) -> str:
    head = rules.literal(f'{{"name": "{name}", "arguments": ')
    return f'{head} {rules.json(schema)} "}}"'


def read_json_call(
    scanner: Scanner, writer: Writer, lead: str, markers: tuple[str, ...], names: Container[str] | None = None
) -> Steps[bool]:
    """Read `lead` and a call, or nothing. Its arguments stream if its name comes first, as is usual.

    Given `names`, an object of any other shape is a call only if it names one of them.
    """
    if name := (yield from scanner.attempt(_read_head(scanner, lead, markers))):
        writer.begin_call(name)
        writer.arguments("{")
        yield from scanner.json(markers, writer.arguments, depth=1)
        yield from scanner.attempt(_read_id(scanner, markers))
        yield from scanner.skip("}")
        return True
    if call := (yield from scanner.attempt(_read_whole(scanner, lead, markers, names))):
        writer.begin_call(call[0])
        writer.arguments(call[1])
    return call is not None


def _read_head(scanner: Scanner, lead: str, markers: tuple[str, ...]) -> Steps[str | None]:
    if not (yield from scanner.skip(lead, "{", '"name"', ":")) or not (yield from scanner.peek('"')):
        return None
    name = yield from _read_value(scanner, markers)
    if not (yield from scanner.skip(",")):
        return None
    keyed = (yield from scanner.skip('"arguments"')) or (yield from scanner.skip('"parameters"'))
    return name if keyed and (yield from scanner.skip(":", "{")) and isinstance(name, str) else None


def _read_id(scanner: Scanner, markers: tuple[str, ...]) -> Steps[bool]:
    """Mistral's models make one up, as their template shows it."""
    return (yield from scanner.skip(",", '"id"', ":")) and bool((yield from _read_value(scanner, markers)))


def _read_whole(
    scanner: Scanner, lead: str, markers: tuple[str, ...], names: Container[str] | None
) -> Steps[tuple[str, str] | None]:
    if not (yield from scanner.skip(lead)) or not (yield from scanner.peek("{")):
        return None
    call = yield from _read_value(scanner, markers)
    if not isinstance(call, dict) or not isinstance(name := call.pop("name", None), str) or not name:
        return None
    arguments = call.pop("arguments" if "arguments" in call else "parameters", {})
    if call not in ({}, {"type": "function"}):  # Its other fields would be lost.
        return None
    if names is not None and name not in names:
        return None
    return name, arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)


def _read_value(scanner: Scanner, markers: tuple[str, ...]) -> Steps[Any]:
    parts: list[str] = []
    yield from scanner.json(markers, parts.append)
    try:
        return strict_json("".join(parts))
    except ValueError:
        return None
