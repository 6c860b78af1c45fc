"""Reading a text that is still arriving.

Each reader is a generator that yields when it needs more text. So a parser is written as if it had
the whole reply, and what it finds cannot depend on where the reply was cut.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._attempting = False
        self._ended = False

    def feed(self, text: str, last: bool) -> None:
        if not self._attempting:
            self._text, self._at = self._text[self._at :], 0
        self._text += text
        self._ended = last

    def attempt(self, reader: Steps[T]) -> Steps[T]:
        """Run `reader`, and put back what it read if its result is false. Attempts do not nest."""
        start, self._attempting = self._at, True
        if not (result := (yield from reader)):
            self._at = start
        self._attempting = False
        return result

    def peek(self, literal: str) -> Steps[bool]:
        """Whether `literal` comes next, after any whitespace."""
        while True:
            start = self._after_space()
            ahead = self._text[start : start + len(literal)]
            if len(ahead) == len(literal) or self._ended or not literal.startswith(ahead):
                return ahead == literal
            yield

    def skip(self, *literals: str) -> Steps[bool]:
        """Pass each of `literals`, with the whitespace before it, up to the first that is not there."""
        for literal in filter(None, literals):
            if not (yield from self.peek(literal)):
                return False
            self._at = self._after_space() + len(literal)
        return True

    def skip_newline(self) -> Steps[None]:
        while self._at == len(self._text) and not self._ended:
            yield
        self._at += self._text.startswith("\n", self._at)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Steps[str | None]:
        """Give `sink` the text before the first of `markers`. Pass and return that marker, if one comes."""
        whole, whole_or_begun = _patterns(markers)
        while True:
            found = (whole if self._ended else whole_or_begun).search(self._text, self._at)
            end = found.start() if found else len(self._text)
            if end > self._at:
                sink(self._text[self._at : end])
            if found and found.lastindex:
                self._at = found.end()
                return found[0]
            self._at = end
            if self._ended:
                return None
            yield

    def read(self, markers: tuple[str, ...]) -> Steps[tuple[str, str | None]]:
        parts: list[str] = []
        marker = yield from self.until(markers, parts.append)
        return "".join(parts), marker

    def json(self, markers: tuple[str, ...], sink: Sink, depth: int = 0) -> Steps[None]:
        """Give `sink` an object, array or string, valid or not. A marker outside its strings ends it."""
        stops = (*'"{}[]', *markers)
        while found := (yield from self.until(stops, sink)):
            if found in markers:
                self._at -= len(found)
                return
            sink(found)
            if found == '"':
                yield from self._rest_of_string(sink)
            else:
                depth += 1 if found in "{[" else -1
            if depth <= 0:
                return

    def _rest_of_string(self, sink: Sink) -> Steps[None]:
        while found := (yield from self.until(('\\"', "\\\\", '"'), sink)):
            sink(found)
            if found == '"':
                return

    def _after_space(self) -> int:
        space = _SPACE.match(self._text, self._at)
        return space.end() if space else self._at


@lru_cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Group 1 is a whole marker. The second pattern also finds a marker's start at the end of the text."""
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    begun = "|".join({re.escape(m[:length]) for m in markers for length in range(1, len(m))}) or "(?!)"
    return re.compile(f"({whole})"), re.compile(rf"({whole})|(?:{begun})\Z")
