"""Qwen3-Coder, Qwen3.5 and later, and Nemotron 3.

<tool_call><function=f><parameter=x>value</parameter></function></tool_call>
"""

from expertly.text.dialects.base import Expected, Schema
from expertly.text.dialects.hermes import BEGIN, END
from expertly.text.dialects.tagged import Tagged, read_name
from expertly.text.reply import Writer
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"


class QwenCoder(Tagged):
    name = "qwen3-coder"
    signs = (FUNCTION, PARAMETER)
    openers = (BEGIN, FUNCTION)  # The models sometimes leave the first out.
    other_markers = (END,)
    begin_call, call_ends = FUNCTION, (END_FUNCTION, END)
    begin_key, key_ends, end_value = PARAMETER, (">",), END_PARAMETER
    padding = "\n"

    def read_calls(self, scanner: Scanner, writer: Writer, expected: Expected, opener: str) -> Steps[bool]:
        head = read_name(scanner, FUNCTION, ">") if opener == BEGIN else _read_bare_name(scanner, expected)
        if name := (yield from scanner.attempt(head)):
            writer.begin_call(name)
            yield from self.read_parameters(scanner, writer, expected, name)
            yield from scanner.skip(END)
        return bool(name)

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        parameters = self.parameters_grammar(rules, name, schema, enforced)
        return rf'"{name}>\n" {parameters} {rules.literal(END_FUNCTION, self.padding, END)}'

    def calls_grammar(self, rules: Rules, call: str, parallel: bool, opener: str) -> str:
        whole = rf'"\n{FUNCTION}" {call}'
        more = rf'("\n" {rules.literal(BEGIN)} {whole})*' if parallel else ""
        return f"{whole if opener == BEGIN else call} {more}"


def _read_bare_name(scanner: Scanner, expected: Expected) -> Steps[str | None]:
    """With no <tool_call>, it takes a tool's name and the next tag to tell a call from words about one."""
    name = yield from read_name(scanner, "", ">")
    return name if name in expected.tools and (yield from scanner.peek(PARAMETER, END_FUNCTION)) else None
