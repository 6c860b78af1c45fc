"""Token ids to text, one token at a time."""

import codecs
from collections.abc import Sequence

from ..errors import Error
from .tokenizer import Tokenizer


class TextStream:
    """The text that follows a prompt, up to the first stop string. A token's cost does not grow with it."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = ()) -> None:
        self._stop = (stop,) if isinstance(stop, str) else tuple(stop)
        for string in self._stop:
            if not isinstance(string, str) or not string:
                raise Error(f"stop must hold non-empty strings, not {string!r}")
        self._tokenizer = tokenizer
        self._first = not any(tokenizer.token_bytes(token_id) for token_id in prompt_ids)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._emitted: list[str] = []
        self.stopped = False

    @property
    def text(self) -> str:
        """Everything that `push` and `flush` have returned."""
        return "".join(self._emitted)

    def push(self, token_id: int) -> str:
        """Take a token, and return the text that no later token can change."""
        data = self._tokenizer.token_bytes(token_id)
        if data and self._first:
            data, self._first = self._tokenizer.token_bytes(token_id, first=True), False
        return self._emit(data, final=False)

    def flush(self) -> str:
        """End the stream, and return what was held back."""
        return self._emit(b"", final=True)

    def _emit(self, data: bytes, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + self._utf8.decode(data, final)
        hits = [(start + len(stop), start) for stop in self._stop if (start := text.find(stop)) >= 0]
        if hits:
            # The stop that ends first wins, so the result does not depend on where tokens divide the text.
            _, end = min(hits)
            self.stopped = True
        else:
            end = len(text) if final else self._possible_stop(text)
        self._held = text[end:]
        self._emitted.append(text[:end])
        return text[:end]

    def _possible_stop(self, text: str) -> int:
        """Where the longest ending that could grow into a stop string begins."""
        for start in range(len(text)):
            ending = text[start:]
            if any(stop.startswith(ending) for stop in self._stop):
                return start
        return len(text)
