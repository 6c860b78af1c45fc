"""Keeping a user's text from spelling the tokens that give a conversation its shape."""

import re
import secrets
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

# Goes inside a control token's text, through the template, and is taken out once the real ones are found.
# No user can guess it, and digits survive `tojson` and changes of case.
BREAK = f"{secrets.randbits(96):029d}"


class ControlTokens:
    def __init__(self, tokens: Iterable[str]) -> None:
        starts = [
            f"{re.escape(first)}(?={_any_of([token[1:] for token in group])})"
            for first, group in groupby(sorted(t for t in tokens if len(t) > 1), lambda token: token[0])
        ]
        self._start = re.compile("|".join(starts) or "(?!)")

    def broken_message(self, message: Mapping[str, Any]) -> Any:
        """The system and the assistant may use markers, but a call's arguments often quote a tool's text."""
        if message["role"] not in ("system", "developer", "assistant"):
            return self.broken(message)
        return (
            {**message, "tool_calls": self.broken(message["tool_calls"])}
            if "tool_calls" in message
            else message
        )

    def broken(self, value: Any) -> Any:
        """`value`, with a BREAK in each control token that its strings spell."""
        if isinstance(value, str):
            return self._start.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, Mapping):
            return {self.broken(key): self.broken(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return self._broken_across([self.broken(item) for item in value])
        return value

    def _broken_across(self, parts: list[Any]) -> list[Any]:
        """Templates join a message's parts, so a token can also be spelt by several."""
        texts = [part for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]
        if self._start.search("".join(part["text"] for part in texts)):
            for part in texts:
                part["text"] += BREAK
        return parts


def _any_of(texts: list[str]) -> str:
    """A pattern for sorted texts, as a tree: a flat list of a thousand is tried one by one at every `<`."""
    if len(texts) == 1 or not texts[0]:
        return re.escape(texts[0])
    branches = (
        re.escape(first) + _any_of([text[1:] for text in group])
        for first, group in groupby(texts, lambda text: text[0])
    )
    return f"(?:{'|'.join(branches)})"
