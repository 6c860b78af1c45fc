"""Mixtral 8x22B: [TOOL_CALLS] [{"name": "f", "arguments": {...}}, ...]."""

from expertly.text.dialects.granite import Granite
from expertly.text.messages import Message, rename_calls
from expertly.text.rules import Rules

BEGIN = "[TOOL_CALLS]"


class Mistral(Granite):
    name = "mistral"
    signs = (BEGIN, '"id"')  # Later models write [ARGS] in place of a list, and their templates show no id.
    openers = (BEGIN,)

    def calls_grammar(self, rules: Rules, call: str, parallel: bool, opener: str) -> str:
        return f'" "? {super().calls_grammar(rules, call, parallel, opener)}'

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The template refuses an id that is not nine characters long."""
        return rename_calls(messages, lambda _, count: f"{count:09d}")
