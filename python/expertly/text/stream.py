"""Token ids to text, one token at a time."""

from __future__ import annotations

import codecs
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING

from expertly import _core
from expertly.errors import Error
from expertly.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from expertly.text.reasoning import Reasoning, Splitter


class TextStream:
    """The text that follows a prompt, up to the first stop string. A token's cost does not grow with it.

    Special tokens add nothing, but for those in `keep`, or all of them without `skip_special_tokens`.
    With `reasoning`, stop strings count only in the answer.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        *,
        keep: Container[int] = (),
        skip_special_tokens: bool = True,
        reasoning: Reasoning | None = None,
    ) -> None:
        self._stop = (stop,) if isinstance(stop, str) else tuple(stop)
        for string in self._stop:
            if not isinstance(string, str) or not string:
                raise Error(f"stop must hold non-empty strings, not {string!r}")
        self._stop_starts = frozenset(string[0] for string in self._stop)
        self._splitter = reasoning.splitter() if reasoning and self._stop else None  # until the answer
        self._tokenizer = tokenizer
        self._keep, self._skip = keep, skip_special_tokens
        self._first = not any(map(tokenizer.token_bytes, prompt_ids))
        self._partial = bytearray()  # the start of a character
        self._held = ""  # the start, perhaps, of a stop string
        self._emitted: list[str] = []
        self.stopped = False
        self.stop_string = ""  # that stopped it

    @property
    def text(self) -> str:
        """Everything that `push` and `flush` have returned."""
        return "".join(self._emitted)

    def push(self, token_id: int) -> str:
        """Take a token, and return the text that no later token can change."""
        text = self._tokenizer._spelling(token_id)
        if isinstance(text, bytes) or self._partial or self._first:
            text = self._decode(self._bytes(token_id), final=False)
        if self._splitter:
            text = self._split(self._splitter, token_id, text)
        elif self._stop and (self._held or self.stopped or not self._stop_starts.isdisjoint(text)):
            text = self._before_stop(text, final=False)
        self._emitted.append(text)
        return text

    def extend(self, token_ids: Sequence[int]) -> None:
        """As `push` for each, for a caller that reads only `text`."""
        if self._first or self._stop or not self._skip or self._keep:
            for token_id in token_ids:
                self.push(token_id)
        else:
            self._emitted.append(self._decode(self._tokenizer._joined_bytes(token_ids), final=False))

    def flush(self) -> str:
        """End the stream, and return what was held back."""
        text = self._decode(b"", final=True)
        text = self._split(self._splitter, None, text) if self._splitter else self._before_stop(text, True)
        self._emitted.append(text)
        return text

    @property
    def _is_plain(self) -> bool:
        """Whether the next token only adds its own text, unless that could start a stop string."""
        return not (self._first or self._splitter or self._held or self.stopped)

    def _shortcut(self) -> _core.TextShortcut:
        """It can stand in for `push` whenever the stream is plain, but adds nothing to `_emitted`."""
        starts = list(map(ord, self._stop_starts))
        return _core.TextShortcut(self._tokenizer._spellings, self._partial, starts)

    def _bytes(self, token_id: int) -> bytes:
        skip = self._skip and token_id not in self._keep
        data = self._tokenizer.token_bytes(token_id, skip_special_tokens=skip)
        if data and self._first:
            self._first = False
            return self._tokenizer.token_bytes(token_id, first=True, skip_special_tokens=skip)
        return data

    def _decode(self, data: bytes, final: bool) -> str:
        self._partial += data
        text, used = codecs.utf_8_decode(self._partial, "replace", final)
        del self._partial[:used]
        return text

    def _split(self, splitter: Splitter, token_id: int | None, text: str) -> str:
        before, answer = splitter.push(token_id, text)
        if answer is None:
            return before
        self._splitter = None
        return before + self._before_stop(answer, final=token_id is None)

    def _before_stop(self, text: str, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + text
        hits = [(start + len(stop), start) for stop in self._stop if (start := text.find(stop)) >= 0]
        if hits:
            # The stop that ends first wins, so the result does not depend on where tokens divide the text.
            after, end = min(hits)
            self.stopped, self.stop_string = True, text[end:after]
        else:
            end = len(text) if final else self._possible_stop(text)
        self._held = text[end:]
        return text[:end]

    def _possible_stop(self, text: str) -> int:
        """Where the longest ending that could grow into a stop string begins."""
        for start, letter in enumerate(text):
            if letter in self._stop_starts and any(stop.startswith(text[start:]) for stop in self._stop):
                return start
        return len(text)
