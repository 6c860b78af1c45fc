"""Kimi K3: the elements `think`, `response` and `tools`, each <|open|>TAG<|sep|>...<|close|>TAG<|sep|>."""

from collections.abc import Mapping
from typing import Any

from expertly.text.dialects.base import Expected, Schema, read_arguments
from expertly.text.dialects.tagged import Key, Tagged, read_name, read_word
from expertly.text.messages import Message, results_in_order
from expertly.text.reply import Writer
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps

OPEN, CLOSE, SEP = "<|open|>", "<|close|>", "<|sep|>"
TOOLS, END_TOOLS = f"{OPEN}tools{SEP}", f"{CLOSE}tools{SEP}"
RESPONSE, END_RESPONSE, END_MESSAGE = f"{OPEN}response{SEP}", f"{CLOSE}response{SEP}", f"{CLOSE}message{SEP}"
BEGIN, END = f'{OPEN}call tool="', f"{CLOSE}call{SEP}"


class KimiK3(Tagged):
    name = "kimi-k3"
    signs = (OPEN, SEP, "<|end_of_msg|>")
    reasoning_signs = ()  # Its prompt always opens either the reasoning or the answer.
    think, end_think, answer_opening = f"{OPEN}think{SEP}", f"{CLOSE}think{SEP}", RESPONSE
    layout = (RESPONSE, END_RESPONSE, END_MESSAGE)
    openers = (TOOLS,)
    other_markers = (OPEN, CLOSE, SEP)
    end_markers = ("<|end_of_msg|>",)
    begin_call, call_ends = BEGIN, (END, END_TOOLS)
    begin_key, key_ends, end_value = f'{OPEN}argument key="', ('"',), f"{CLOSE}argument{SEP}"
    gap = ""

    def read_calls(self, scanner: Scanner, writer: Writer, expected: Expected, opener: str) -> Steps[bool]:
        called = False
        while name := (yield from scanner.attempt(_read_head(scanner))):
            called = True
            writer.begin_call(name)
            if (yield from scanner.skip(f'{OPEN}json type="object"{SEP}')):
                yield from read_arguments(scanner, writer, (f"{CLOSE}json{SEP}",))
                yield from scanner.skip(END)
            else:
                yield from self.read_parameters(scanner, writer, expected, name)
            if (yield from scanner.skip(END_TOOLS)):
                break
        return called

    def read_key(self, scanner: Scanner) -> Steps[Key | None]:
        if not (name := (yield from read_word(scanner, self.begin_key, *self.key_ends))):
            return None
        kind = yield from read_word(scanner, 'type="', f'"{SEP}')
        if not (kind and kind.isascii() and kind.isalpha()):
            return None
        return Key(name.replace("&quot;", '"').replace("&amp;", "&"), kind == "string")

    def answer_grammar(self, rules: Rules, expected: Expected, calls: Mapping[str, str]) -> str:
        opening = "" if expected.reasoning == "none" else rules.literal(RESPONSE)
        choices = []
        if calls:
            free = expected.answer is None and not expected.must_call
            words = (rules.until if free else rules.literal)(END_RESPONSE)
            choices.append(f"{words} {rules.literal(TOOLS)} {calls[TOOLS]}")
        if expected.answer is not None and not expected.must_call:
            choices.append(f"{rules.answer(expected.answer)} {rules.literal(END_RESPONSE, END_MESSAGE)}")
        elif not expected.must_call:
            choices.append(f"{rules.until(END_RESPONSE)} {rules.literal(END_MESSAGE)}")
            choices += [f"{rules.until(opener)} {rest}" for opener, rest in calls.items()]
        return f"{opening} {rules.either(choices)}"

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        head = " /[0-9]{1,4}/ ".join((rules.literal(BEGIN, name, '" index="'), rules.literal('"', SEP)))
        return f"{head} {self.parameters_grammar(rules, name, schema, enforced)} {rules.literal(END)}"

    def key_end_grammar(self, rules: Rules) -> str:
        return f'/" type="(string|number|boolean|null|object|array)"/ {rules.literal(SEP)}'

    def calls_grammar(self, rules: Rules, call: str, parallel: bool, opener: str) -> str:
        return f"{call}{'+' if parallel else ''} {rules.literal(END_TOOLS, END_MESSAGE)}"

    def adapt(self, messages: list[Message]) -> list[Message]:
        return results_in_order(messages)

    def request_variables(self, tool_choice: object, response_format: object) -> dict[str, Any]:
        return {"tool_choice": tool_choice, "response_format": response_format}


def _read_head(scanner: Scanner) -> Steps[str | None]:
    if not (name := (yield from read_name(scanner, BEGIN, '"'))):
        return None
    index = yield from read_word(scanner, 'index="', f'"{SEP}')
    return name if index and index.isdigit() else None
