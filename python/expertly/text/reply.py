"""A chat reply, sorted into reasoning, content and tool calls as it streams."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from expertly.text.scanner import Scanner, Sink, Steps


@dataclass(slots=True)
class ToolCall:
    """In a delta, only a call's first part has its id and name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


@dataclass(slots=True)
class Reply:
    """A whole reply, or a delta: what some more text adds to it."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.tool_calls)


class Trimmed:
    """Holds whitespace back until text follows, for that which stands around a marker is only layout."""

    def __init__(self, sink: Sink, trim_start: bool = True) -> None:
        self._sink = sink
        self._held: list[str] = []
        self.trim_start = trim_start
        self.empty = True

    def write(self, text: str) -> None:
        if not (words := text.rstrip()):
            self._held.append(text)
            return
        body = "".join(self._held) + words
        self._held = [text[len(words) :]]
        if self.empty and self.trim_start:  # Blank lines go, and the first line keeps its indentation.
            body = body[body.rfind("\n", 0, len(body) - len(body.lstrip())) + 1 :]
        self.empty = False
        self._sink(body)

    def flush(self) -> None:
        self._sink("".join(self._held))
        self._held = []


class Writer:
    """Where a dialect puts what it finds."""

    def __init__(self) -> None:
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._changed: list[tuple[ToolCall, int]] = []  # with the first new part of each one's arguments
        self.reasoning = Trimmed(self._reasoning.append)
        self.content = Trimmed(self._content.append, trim_start=False)
        self.calls: list[list[str]] = []  # the parts of each one's arguments
        self.thinking = False
        self.answer_start: int | None = None

    def begin_call(self, name: str, call_id: str | None = None) -> None:
        call = ToolCall(len(self.calls), call_id or f"call_{secrets.token_hex(12)}", name)
        self._changed.append((call, 0))
        self.calls.append([])
        self.thinking, self.content.trim_start = False, True

    def arguments(self, text: str) -> None:
        if not self._changed:
            self._changed.append((ToolCall(len(self.calls) - 1), len(self.calls[-1])))
        self.calls[-1].append(text)

    def take_delta(self) -> Reply:
        delta = Reply("".join(self._reasoning), "".join(self._content))
        for call, first in self._changed:
            call.arguments = "".join(self.calls[call.index][first:])
            delta.tool_calls.append(call)
        self._reasoning.clear()
        self._content.clear()
        self._changed.clear()
        return delta


class ReplyParser:
    """The deltas add up to the same reply however the text is cut, in time linear in its length.

    A call is reported once its name is known, and its arguments are passed on as written, even if they are
    invalid or cut off. A call that fails before that point stays text, markers included.
    """

    def __init__(self, read: Callable[[Scanner, Writer], Steps[None]]) -> None:
        self._scanner, self._writer = Scanner(), Writer()
        self._steps = read(self._scanner, self._writer)

    @property
    def called(self) -> bool:
        """Whether any call has begun."""
        return bool(self._writer.calls)

    @property
    def calls_whole(self) -> bool:
        """Whether there are calls, and the arguments of each are a JSON object. Ask once, at the end."""
        return self.called and all(json_object("".join(parts)) is not None for parts in self._writer.calls)

    @property
    def thinking(self) -> bool:
        """Whether the next text would be reasoning."""
        return self._writer.thinking

    @property
    def answering(self) -> bool:
        return self._writer.answer_start is not None

    @property
    def before_answer(self) -> int:
        """How many of the reply's characters are known to come before its answer."""
        start = self._writer.answer_start
        return self._scanner.settled if start is None else start

    def push(self, text: str, last: bool = False) -> Reply:
        """What `text` adds. With `last`, that includes all that was held back, and the reply is over."""
        writer = self._writer
        self._scanner.feed(text, last)
        next(self._steps, None)
        if last and not writer.calls:
            writer.content.flush()
        return writer.take_delta()


def strict_json(text: str) -> Any:
    """Raises ValueError unless any client's parser would take `text`."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # An escape can be a lone surrogate.
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    return value


def json_object(text: str) -> dict[str, Any] | None:
    try:
        return value if isinstance(value := strict_json(text), dict) else None
    except ValueError:
        return None
