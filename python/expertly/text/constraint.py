"""What an answer must be: JSON that fits a schema, a regular expression, one of some texts, or a grammar."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from expertly.errors import Error
from expertly.text.schema import MAX_CHARACTERS, schema_rule

# llguidance follows a grammar's rules and brackets by recursion. This many fit a stack of 2 MiB.
MAX_RULES, MAX_BRACKETS = 250, 500


@dataclass(frozen=True, kw_only=True)
class Constraint:
    """Exactly one field is given. The whole answer must match it."""

    json: Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # GBNF, or llguidance's Lark

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value is not None]
        if len(given) != 1:
            raise Error(f"a constraint needs exactly one of json, regex, choice and grammar, not {given}")
        if self.choice is not None:
            if not isinstance(self.choice, list | tuple) or not self.choice:
                raise Error(f"choice is {self.choice!r:.80}, and must be a list of at least one string")
            _check_texts("choice", self.choice)
        elif self.json is None:
            _check_texts(given[0], [getattr(self, given[0])])

    def rule(self) -> str:
        """The expression in llguidance's Lark."""
        if self.regex is not None:
            from llguidance import regex_to_lark

            if (len(self.regex) - len(self.regex.rstrip("\\"))) % 2:  # llguidance would drop it.
                raise Error("the regex ends in a backslash that escapes nothing")
            return f"/{regex_to_lark(self.regex)}/" if self.regex else '""'
        if self.choice is not None:  # As one terminal, any number of choices is one item to the parser.
            choices = " | ".join(json.dumps(text, ensure_ascii=False) for text in self.choice)
            return f"%lark {{\nstart: CHOICE\nCHOICE: {choices}\n}}"
        if self.grammar is not None:
            return f"%lark {{\n{_lark(self.grammar)}\n}}"
        return schema_rule(self.json)


def as_constraint(answer: Constraint | Mapping[str, Any] | None) -> Constraint:
    """A schema stands for JSON that fits it, and None for any object."""
    if isinstance(answer, Constraint):
        return answer
    return Constraint(json={"type": "object"} if answer is None else answer)


def _check_texts(name: str, texts: Sequence[object]) -> None:
    for text in texts:
        if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
            raise Error(f"{name} takes text, not {text!r:.80}")
    if (length := sum(len(str(text)) for text in texts)) > MAX_CHARACTERS:
        raise Error(f"{name} has {length} characters, and the limit is {MAX_CHARACTERS}")


def _lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    rules, brackets = len(re.findall(":+", grammar)), grammar.count("(") + grammar.count("[")
    if rules > MAX_RULES or brackets > MAX_BRACKETS:
        raise Error(
            f"the grammar has {rules} rules and {brackets} brackets, "
            f"and the limits are {MAX_RULES} and {MAX_BRACKETS}"
        )
    try:
        lark: str = any_to_lark(grammar) if "::=" in grammar else grammar
    except Exception as error:  # The converter raises plain Exception.
        raise Error(f"the grammar is not valid GBNF: {error!s:.200}") from None
    for inline in re.finditer(r"%json\s*", lark):  # Such a schema has the limits of any other.
        with suppress(ValueError, RecursionError):
            schema_rule(json.JSONDecoder().raw_decode(lark, inline.end())[0])
    return lark
