"""Reading a text that is still arriving.

Each reader is a generator that yields when it needs more text. So a parser is written as if it had
the whole reply, and what it finds cannot depend on where the reply was cut.
"""

import json
import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]
Sink = Callable[[str], object]

_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_WORD = re.compile(r"\S")
# Past this many failures over one place, attempts there fail unread. That keeps the work linear.
_MAX_REREADS = 16


class Scanner:
    def __init__(self) -> None:
        self._text = ""  # the latest piece, after whatever was unread when it came
        self._at = 0
        self._offset = 0  # of `_text` in the reply
        self._marks: list[int] = []  # where readers may go back to, the outermost first
        self._past: list[str] = []  # the reply from the first mark up to `_text`
        self._failures: list[int] = []  # how far failed attempts got
        self._ended = False

    @property
    def position(self) -> int:
        return self._offset + self._at

    @property
    def settled(self) -> int:
        """The length of the text that will not be read again."""
        return self._marks[0] if self._marks else self.position

    def feed(self, text: str, last: bool) -> None:
        if self._marks:
            self._past.append(self._text[max(0, self._marks[0] - self._offset) : self._at])
        self._offset += self._at
        self._text, self._at = self._text[self._at :] + text, 0
        self._ended = last

    def attempt(self, reader: Steps[T]) -> Steps[T | None]:
        """Run `reader`, and put back what it read if its result is false."""
        self._failures = [end for end in self._failures if end > self.position]
        if len(self._failures) >= _MAX_REREADS:
            return None
        self._marks.append(self.position)
        if not (result := (yield from reader)):
            self._failures.append(self.position)
        self._unmark(go_back=not result)
        return result

    def look(self, reader: Steps[T]) -> Steps[T]:
        """Run `reader`, and put back what it read."""
        self._marks.append(self.position)
        result = yield from reader
        self._unmark(go_back=True)
        return result

    def unread(self, marker: str) -> None:
        """Put back the marker that `until` has just passed."""
        self._at -= len(marker)

    def peek(self, *literals: str) -> Steps[bool]:
        """Whether one of `literals` comes next, after any whitespace."""
        return self.look(self._pass_word(literals))

    def skip(self, *literals: str) -> Steps[bool]:
        """Pass each of `literals`, with the whitespace before it, up to the first that is not there."""
        for literal in filter(None, literals):
            self._marks.append(self.position)
            found = yield from self._pass_word((literal,))
            self._unmark(go_back=not found)
            if not found:
                return False
        return True

    def skip_space(self) -> Steps[int]:
        """Returns the position after it."""
        while not (word := _WORD.search(self._text, self._at)):
            self._at = len(self._text)
            if self._ended:
                return self.position
            yield
        self._at = word.start()
        return self.position

    def skip_newline(self) -> Steps[None]:
        while self._at == len(self._text) and not self._ended:
            yield
        self._at += self._text.startswith("\n", self._at)

    def at_end(self) -> Steps[bool]:
        """Whether only whitespace is left."""
        return (yield from self.look(self.skip_space())) == self._offset + len(self._text)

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
                self.unread(found)
                return
            sink(found)
            if found == '"':
                yield from self._rest_of_string(sink, inner=depth > 0)
            else:
                depth += 1 if found in "{[" else -1
            if depth <= 0:
                return

    def _rest_of_string(self, sink: Sink, inner: bool) -> Steps[None]:
        """Models write newlines and tabs as they are, which JSON forbids."""
        escaping = (lambda text: sink(text.translate(_ESCAPES))) if inner else sink
        while found := (yield from self.until(('\\"', "\\\\", '"'), escaping)):
            sink(found)
            if found == '"':
                return

    def _pass_word(self, literals: tuple[str, ...]) -> Steps[bool]:
        yield from self.skip_space()
        for literal in literals:
            while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
                if self._ended or not literal.startswith(ahead):
                    break
                yield
            else:
                self._at += len(literal)
                return True
        return False

    def _unmark(self, go_back: bool) -> None:
        mark = self._marks.pop()
        if go_back:
            pieces = [self._text]
            while self._offset > mark:
                pieces.append(self._past.pop())
                self._offset -= len(pieces[-1])
            self._text, self._at = "".join(reversed(pieces)), mark - self._offset
        if not self._marks:
            self._past.clear()


@lru_cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Group 1 is a whole marker. The second pattern also finds a marker's start at the end of the text."""
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    begun = "|".join({re.escape(m[:length]) for m in markers for length in range(1, len(m))}) or "(?!)"
    return re.compile(f"({whole})"), re.compile(rf"({whole})|(?:{begun})\Z")
