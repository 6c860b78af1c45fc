"""MiniMax-M2: in <minimax:tool_call>, <invoke name="f"><parameter name="x">value</parameter></invoke>."""

from expertly.text.dialects.base import Expected, Schema
from expertly.text.dialects.tagged import Tagged, read_name
from expertly.text.reply import Writer
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps

SECTION, END_SECTION = "<minimax:tool_call>", "</minimax:tool_call>"
BEGIN, END = '<invoke name="', "</invoke>"


class MiniMax(Tagged):
    name = "minimax-m2"
    signs = openers = (SECTION,)
    other_markers = (END_SECTION,)
    begin_call, call_ends = BEGIN, (END, END_SECTION)
    begin_key, key_ends, end_value = '<parameter name="', ('">',), "</parameter>"

    def read_calls(self, scanner: Scanner, writer: Writer, expected: Expected, opener: str) -> Steps[bool]:
        called = False
        while name := (yield from scanner.attempt(read_name(scanner, BEGIN, '">'))):
            called = True
            writer.begin_call(name)
            yield from self.read_parameters(scanner, writer, expected, name)
            if (yield from scanner.skip(END_SECTION)):
                break
        return called

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        head = rules.literal(BEGIN, name, '">\n')
        return rf'{head} {self.parameters_grammar(rules, name, schema, enforced)} "{END}\n"'

    def calls_grammar(self, rules: Rules, call: str, parallel: bool, opener: str) -> str:
        return rf'"\n" {call}{"+" if parallel else ""} {rules.literal(END_SECTION)}'
