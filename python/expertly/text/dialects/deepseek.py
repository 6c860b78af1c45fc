"""DeepSeek: a section of calls between markers. V3 and R1 fence their arguments, and V3.1 does not."""

import json
from typing import ClassVar

from expertly.text.dialects.base import Dialect, Expected, Schema, read_arguments
from expertly.text.messages import TOOL_NAME, Message, function_of
from expertly.text.reply import Writer
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps

SECTION, END_SECTION, BEGIN, END, SEPARATOR = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)
FENCE = "```"


class DeepSeekV31(Dialect):
    name = "deepseek-v3.1"
    signs: ClassVar[tuple[str, ...]] = (SECTION,)
    openers = (SECTION,)
    other_markers = (END_SECTION, BEGIN, END, SEPARATOR)
    # A call is BEGIN, these around its name and its arguments, and END.
    _before: ClassVar[tuple[str, ...]] = ()
    _between = SEPARATOR
    _after: ClassVar[tuple[str, ...]] = ()

    def read_calls(self, scanner: Scanner, writer: Writer, expected: Expected, opener: str) -> Steps[bool]:
        called = False
        while name := (yield from scanner.attempt(self._read_name(scanner))):
            called = True
            writer.begin_call(name)
            marker = yield from read_arguments(scanner, writer, (END, END_SECTION, FENCE))
            if marker == FENCE:
                yield from scanner.skip(END)
            if marker == END_SECTION or (yield from scanner.skip(END_SECTION)):
                break
        return called

    def _read_name(self, scanner: Scanner) -> Steps[str | None]:
        if not (yield from scanner.skip(BEGIN, *self._before)):
            return None
        between = self._between.strip()
        name, marker = yield from scanner.read((between, BEGIN, END))
        return name.strip() if marker == between and TOOL_NAME.fullmatch(name.strip()) else None

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        head = rules.literal(BEGIN, *self._before, name, self._between)
        return f"{head} {rules.json(schema if enforced else None)} {rules.literal(*self._after, END)}"

    def calls_grammar(self, rules: Rules, call: str, parallel: bool, opener: str) -> str:
        more = rf'("\n"? {call})*' if parallel else ""
        return f"{call} {more} {rules.literal(END_SECTION)}"

    def describe_tools(self, tools: list[Message]) -> str:
        """DeepSeek's templates show calls and their results, but not the tools."""
        functions = "".join(
            f"\n### {function.get('name')}\nDescription: {function.get('description', '')}\n\n"
            f"Parameters: {json.dumps(function.get('parameters', {}), ensure_ascii=False)}\n"
            for function in map(function_of, tools)
        )
        call = "".join((BEGIN, *self._before, "NAME", self._between, "ARGUMENTS", *self._after, END))
        return (
            f"## Tools\nYou can call these tools:\n{functions}\n"
            f"To call them, write exactly this:\n{SECTION}{call}{END_SECTION}\n"
            "NAME is a tool's name, and ARGUMENTS is a JSON object that fits its parameters. "
            f"Further calls go before {END_SECTION}."
        )


class DeepSeekV3(DeepSeekV31):
    name = "deepseek-v3"
    signs = (SECTION, FENCE + "json")
    _before = ("function", SEPARATOR)
    _between = f"\n{FENCE}json\n"
    _after = (f"\n{FENCE}",)
