"""GLM and Laguna: <tool_call>f<arg_key>x</arg_key><arg_value>value</arg_value></tool_call>.

GLM-4.5 and the first Laguna put a newline between tags, and later ones put none.
"""

from expertly.text.dialects.base import Expected, Schema
from expertly.text.dialects.hermes import BEGIN, END
from expertly.text.dialects.tagged import Tagged
from expertly.text.messages import TOOL_NAME
from expertly.text.reply import Writer
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps

KEY, END_KEY, VALUE, END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Glm(Tagged):
    name = "glm"
    signs = (BEGIN, KEY)
    openers = (BEGIN,)
    other_markers = (END, KEY, END_KEY, VALUE, END_VALUE)
    end_markers = ("<|observation|>", "<|user|>", "</assistant>")
    begin_call, call_ends = BEGIN, (END,)
    begin_key, key_ends, end_value = KEY, (END_KEY, VALUE), END_VALUE
    gap = r'"\n"?'

    def read_calls(self, scanner: Scanner, writer: Writer, expected: Expected, opener: str) -> Steps[bool]:
        if name := (yield from scanner.attempt(_read_name(scanner))):
            writer.begin_call(name)
            yield from self.read_parameters(scanner, writer, expected, name)
        return bool(name)

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        parameters = self.parameters_grammar(rules, name, schema, enforced)
        return f"{rules.literal(name)} {self.gap} {parameters} {rules.literal(END)}"

    def key_end_grammar(self, rules: Rules) -> str:
        return f"{rules.literal(END_KEY)} {self.gap} {rules.literal(VALUE)}"

    def calls_grammar(self, rules: Rules, call: str, parallel: bool, opener: str) -> str:
        more = f"({self.gap} {rules.literal(BEGIN)} {call})*" if parallel else ""
        return f"{call} {more} {self.gap}"


def _read_name(scanner: Scanner) -> Steps[str | None]:
    yield from scanner.skip_space()
    name, marker = yield from scanner.read(("<", "\n", " "))
    scanner.unread(marker or "")
    return name if TOOL_NAME.fullmatch(name) and (yield from scanner.peek(KEY, END)) else None
