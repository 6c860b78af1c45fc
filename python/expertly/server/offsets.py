"""Where each token stands in a reply's text, for the `text_offset` of /v1/completions."""

import codecs
from collections.abc import Sequence

from expertly.text import Tokenizer


class Cursor:
    """Spells tokens as the engine does. One that begins inside a character stands after that character."""

    def __init__(
        self, tokenizer: Tokenizer | None, skip_special_tokens: bool, after: Sequence[int] = (), at: int = 0
    ) -> None:
        self._tokenizer, self._skip = tokenizer, skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._first = tokenizer is None or not any(map(tokenizer.token_bytes, after))
        self._at = at
        self.parts: list[str] = []  # what each token added

    def push(self, token: int) -> int:
        """Returns the token's offset."""
        offset, data = self._at + bool(self._decoder.getstate()[0]), b""
        if self._tokenizer and self._tokenizer.token_bytes(token, skip_special_tokens=self._skip):
            data = self._tokenizer.token_bytes(token, first=self._first, skip_special_tokens=False)
            self._first = False
        self.parts.append(self._decoder.decode(data))
        self._at += len(self.parts[-1])
        return offset

    def text(self) -> str:
        return "".join(self.parts) + self._decoder.decode(b"", final=True)


def spell(tokenizer: Tokenizer | None, ids: list[int], skip_special_tokens: bool) -> tuple[str, list[int]]:
    """The text of a prompt that came as ids, and their offsets in it."""
    cursor = Cursor(tokenizer, skip_special_tokens)
    offsets = list(map(cursor.push, ids))
    return cursor.text(), offsets


def locate(tokenizer: Tokenizer, text: str, ids: list[int]) -> tuple[str, list[int]]:
    """The same for one that came as text. If the tokenizer normalised it, that is the text returned."""
    own = tokenizer.encode(text, add_special_tokens=False)
    before = next((i for i in range(len(ids) - len(own) + 1) if ids[i : i + len(own)] == own), 0)
    cursor = Cursor(tokenizer, skip_special_tokens=False)
    offsets = list(map(cursor.push, own))
    if (fitted := _fitted(offsets, cursor.parts, text)) is None:
        text, fitted = cursor.text(), offsets
    # Tokens that the tokenizer put around the text, such as a BOS, take no room in it.
    return text, [0] * before + fitted + [len(text)] * (len(ids) - before - len(own))


def _fitted(offsets: list[int], parts: list[str], text: str) -> list[int] | None:
    """SentencePiece puts a space after each special token, which the text does not have."""
    fitted, at, spaces = [], 0, 0
    for offset, part in zip(offsets, parts, strict=True):
        fitted.append(offset - spaces)
        if part.startswith(" ") and not text.startswith(part, at):
            part, spaces = part[1:], spaces + 1
        if not text.startswith(part, at):
            return None
        at += len(part)
    return fitted if at == len(text) else None
