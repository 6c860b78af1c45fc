"""The grammar of a whole reply, put together in llguidance's Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from expertly.errors import Error
from expertly.text.constraint import Constraint
from expertly.text.grammar import JsonGrammar, Matcher
from expertly.text.schema import MAX_CHARACTERS, schema_rule

_MAX_WRITTEN = 10 * MAX_CHARACTERS  # with repeats, which cost time though the grammar holds each once


class Rules:
    """Each method returns an expression, and defines the rules that it needs."""

    TEXT = "TEXT"  # any text that holds no marker's token

    def __init__(self, grammar: JsonGrammar) -> None:
        self._grammar = grammar
        self._names: dict[tuple[str, str], str] = {}  # of each rule, by its options and expression
        self._written = 0

    def literal(self, *texts: str) -> str:
        return self._grammar.literal("".join(texts))

    def json(self, schema: Mapping[str, Any] | None) -> str:
        return self._define(schema_rule(schema))

    def answer(self, answer: Constraint) -> str:
        return self._define(answer.rule())

    def check(self, schema: Mapping[str, Any]) -> None:
        """Refuse a bad schema, which a dialect is about to take apart."""
        self._grammar.matcher(schema)

    def either(self, choices: Iterable[str]) -> str:
        return self._define(" | ".join(choices))

    def until(self, *markers: str) -> str:
        """Any text, and then one of `markers`. One that is spelt out counts too, as it does for a parser."""
        spelt = [json.dumps(marker, ensure_ascii=False) for marker in markers]
        tokens = [token for marker in markers if (token := self.literal(marker)) not in spelt]
        lazy = self._define(f"TEXT ({' | '.join(spelt)})", "[lazy]")
        return self.either([lazy, *map(_after_text, tokens)])

    def matcher(self, start: str) -> Matcher:
        rules = [f"{name}{options}: {expression}" for (options, expression), name in self._names.items()]
        return self._grammar.compile("\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *rules]))

    def _define(self, expression: str, options: str = "") -> str:
        self._written += len(expression)
        if self._written > _MAX_WRITTEN:
            raise Error("the tools' schemas are too large, once each parameter has its own definitions")
        return self._names.setdefault((options, expression), f"rule_{len(self._names)}")


def _after_text(marker: str) -> str:
    """The lexer is greedy, so any characters before the marker's token must be one lexeme with the text."""
    before, opening, rest = marker.partition("<[")
    if not before:
        return f"TEXT {marker}"
    characters = "".join(f"\\x{{{ord(character):x}}}" for character in json.loads(before))
    return f"/(?s:.*){characters}/ {opening}{rest}"
