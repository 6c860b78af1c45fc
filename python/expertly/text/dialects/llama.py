"""Llama 3.1 to 3.3: {"name": "f", "parameters": {...}}, perhaps after <|python_tag|>. `;` joins calls."""

from expertly.text.dialects.base import Dialect, Expected, Schema
from expertly.text.dialects.hermes import read_json_call
from expertly.text.reply import Writer
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps

TAG, HEAD = "<|python_tag|>", '{"name": "'


class Llama3(Dialect):
    name = "llama3"
    signs = ("<|start_header_id|>", "ipython", '"parameters"')
    openers = (TAG, HEAD)
    end_markers = ("<|eom_id|>", "<|eot_id|>")

    def read_answer(self, scanner: Scanner, writer: Writer, expected: Expected) -> Steps[None]:
        if expected.tools and not expected.constrained:  # An answer that is one object may be spelt any way.
            yield from _read_list(scanner, writer, expected, tagged=False)
        yield from super().read_answer(scanner, writer, expected)

    def read_calls(self, scanner: Scanner, writer: Writer, expected: Expected, opener: str) -> Steps[bool]:
        if opener == TAG:
            return (yield from _read_list(scanner, writer, expected, tagged=True))
        scanner.unread(HEAD)
        if not (called := (yield from _read_list(scanner, writer, expected, tagged=False))):
            yield from scanner.skip(HEAD)
        return called

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        rest_of_head = rules.literal(name, '", "parameters": ')
        return f'{rest_of_head} {rules.json(schema if enforced else None)} "}}"'

    def calls_grammar(self, rules: Rules, call: str, parallel: bool, opener: str) -> str:
        more = f"({rules.literal('; ', HEAD)} {call})*" if parallel else ""
        return f"{rules.literal(HEAD) if opener == TAG else ''} {call} {more}"


def _read_list(scanner: Scanner, writer: Writer, expected: Expected, tagged: bool) -> Steps[bool]:
    names = None if tagged else expected.tools
    if not (yield from read_json_call(scanner, writer, "", (TAG,), names)):
        return False
    while (yield from read_json_call(scanner, writer, ";", (TAG,), names)):
        pass
    return True
