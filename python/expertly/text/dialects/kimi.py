"""Kimi K2 and Kimi-Linear: a section of calls between markers, each headed by an id such as functions.f:0."""

import re
from collections.abc import Callable
from typing import Any

from expertly.text.dialects.base import Dialect, Expected, Schema, read_arguments
from expertly.text.dialects.typescript import declarations, sorted_keys
from expertly.text.messages import TOOL_NAME, Message, rename_calls
from expertly.text.reply import Writer
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps

SECTION, END_SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
BEGIN, ARGUMENTS, END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_ID = re.compile(rf"\s*((?:functions\.)?({TOOL_NAME.pattern}):\d+)\s*")


class Kimi(Dialect):
    name = "kimi-k2"
    signs = (SECTION,)
    openers = (SECTION,)
    other_markers = (END_SECTION, BEGIN, ARGUMENTS, END)

    def read_calls(self, scanner: Scanner, writer: Writer, expected: Expected, opener: str) -> Steps[bool]:
        called = False
        while head := (yield from scanner.attempt(_read_id(scanner))):
            called = True
            writer.begin_call(head[2], call_id=head[1])
            marker = yield from read_arguments(scanner, writer, (END, END_SECTION))
            if marker == END_SECTION or (yield from scanner.skip(END_SECTION)):
                break
        return called

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        head = f"{rules.literal(BEGIN, f'functions.{name}:')} /[0-9]{{1,4}}/ {rules.literal(ARGUMENTS)}"
        return f"{head} {rules.json(schema if enforced else None)} {rules.literal(END)}"

    def calls_grammar(self, rules: Rules, call: str, parallel: bool, opener: str) -> str:
        return f"{call}{'+' if parallel else ''} {rules.literal(END_SECTION)}"

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The template shows a call's id in place of its name, so ids made elsewhere are rewritten."""
        return rename_calls(messages, lambda name, count: f"functions.{name}:{count}")

    def tool_variables(self, tools: list[Message], reads: Callable[[str], bool]) -> dict[str, Any]:
        """From K2.5 on, code in the checkpoint declares the tools in TypeScript."""
        if not reads("tools_ts_str"):
            return {}
        tools = sorted_keys(tools)
        return {"tools": tools, "tools_ts_str": declarations(tools)}


def _read_id(scanner: Scanner) -> Steps[re.Match[str] | None]:
    if not (yield from scanner.skip(BEGIN)):
        return None
    head, marker = yield from scanner.read((ARGUMENTS, BEGIN, END))
    return _ID.fullmatch(head) if marker == ARGUMENTS else None
