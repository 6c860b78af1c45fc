"""A chat reply, sorted into reasoning, content and tool calls as it streams."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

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
        self._held = ""
        self.trim_start = trim_start
        self.empty = True

    def write(self, text: str) -> None:
        text = self._held + text
        body = text.rstrip()
        self._held = text[len(body) :]
        if body:
            if self.empty and self.trim_start:  # Blank lines go, and the first line keeps its indentation.
                body = body[body.rfind("\n", 0, len(body) - len(body.lstrip())) + 1 :]
            self.empty = False
            self._sink(body)

    def flush(self) -> None:
        self._sink(self._held)
        self._held = ""


class Writer:
    """Where a dialect puts what it finds."""

    def __init__(self) -> None:
        self.delta = Reply()
        self.reasoning = Trimmed(self._add_reasoning)
        self.content = Trimmed(self._add_content, trim_start=False)
        self.calls = 0

    def begin_call(self, name: str, call_id: str | None = None) -> None:
        self.delta.tool_calls.append(ToolCall(self.calls, call_id or f"call_{secrets.token_hex(12)}", name))
        self.calls += 1
        self.content.trim_start = True

    def arguments(self, text: str) -> None:
        if not self.delta.tool_calls:
            self.delta.tool_calls.append(ToolCall(self.calls - 1))
        self.delta.tool_calls[-1].arguments += text

    def _add_reasoning(self, text: str) -> None:
        self.delta.reasoning += text

    def _add_content(self, text: str) -> None:
        self.delta.content += text


class ReplyParser:
    """The deltas add up to the same reply however the text is cut.

    A call is reported once its name is known, and its arguments are passed on as written, even if they are
    invalid or cut off. A call that fails before that point becomes content, markers included.
    """

    def __init__(self, read: Callable[[Scanner, Writer], Steps[None]]) -> None:
        self._scanner, self._writer = Scanner(), Writer()
        self._steps = read(self._scanner, self._writer)

    @property
    def called(self) -> bool:
        """Whether any call has begun."""
        return self._writer.calls > 0

    def push(self, text: str, last: bool = False) -> Reply:
        """What `text` adds. With `last`, that includes all that was held back, and the reply is over."""
        writer = self._writer
        self._scanner.feed(text, last)
        next(self._steps, None)
        if last and not writer.calls:
            writer.content.flush()
        delta, writer.delta = writer.delta, Reply()
        return delta
