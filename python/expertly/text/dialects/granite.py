"""Granite 3: <|tool_call|>[{"name": "f", "arguments": {...}}, ...]. Granite 4 follows Hermes."""

import json
from typing import ClassVar

from expertly.text.dialects.base import Dialect, Expected, Schema
from expertly.text.dialects.hermes import json_call_grammar, read_json_call
from expertly.text.messages import Message, function_of
from expertly.text.reply import Writer
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps

BEGIN = "<|tool_call|>"


class Granite(Dialect):
    name = "granite"
    signs: ClassVar[tuple[str, ...]] = (BEGIN, "<|start_of_role|>")
    # Granite 3.1 writes the second, whatever its prompt says.
    openers: ClassVar[tuple[str, ...]] = (BEGIN, "<tool_call>")

    def read_calls(self, scanner: Scanner, writer: Writer, expected: Expected, opener: str) -> Steps[bool]:
        if not (yield from read_json_call(scanner, writer, "[", self.openers)):
            return (yield from read_json_call(scanner, writer, "", self.openers))
        while (yield from read_json_call(scanner, writer, ",", self.openers)):
            pass
        yield from scanner.skip("]")
        return True

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        return json_call_grammar(rules, name, schema if enforced else None)

    def calls_grammar(self, rules: Rules, call: str, parallel: bool, opener: str) -> str:
        return f'"[" {call} (", " {call})* "]"' if parallel else f'"[" {call} "]"'

    def write_calls(self, calls: list[Message]) -> str:
        return BEGIN + json.dumps(list(map(function_of, calls)), ensure_ascii=False)
