"""Refusing a text that cannot fit the context, at a small part of the cost of encoding it."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from expertly.errors import Error

EXACT_CHARACTERS = 1 << 18  # A shorter text is simply encoded.
_BLOCK = 1 << 15
_USUAL_CHARACTERS_PER_TOKEN = 5
_TOKENS_PER_CUT = 128  # far more than a cut adds to a text's count
_GRAM = 4
_TABLE_BITS = 21
_MANY_MARKS = re.compile(r"[^\x00-\u02ff\w]{32}")  # Python sorts a run of combining marks in quadratic time.


class ContextOverflow(Error):
    """A prompt has more tokens than the context holds. `tokens` may be a lower bound."""

    def __init__(self, tokens: int, limit: int, exact: bool = True) -> None:
        super().__init__(tokens, limit, exact)
        self.tokens, self.limit, self.exact = tokens, limit, exact

    def __str__(self) -> str:
        count = self.tokens if self.exact else f"at least {self.tokens}"
        return f"the prompt has {count} tokens, and the context holds {self.limit}"


class LongestTokens:
    """For each run of four bytes, the length of the longest token that holds it.

    A byte's token is no longer than the largest entry over that byte. So the reciprocals of those
    entries, summed over a text, are at most its number of tokens.
    """

    def __init__(self, tokens: Sequence[bytes], composes: bool) -> None:
        """`composes` tells whether the tokenizer first brings a text to NFC, which may shorten it."""
        self._composes = composes
        sizes = np.fromiter(map(len, tokens), np.int32, len(tokens))
        starts = np.cumsum(sizes) - sizes
        slots = _slots(b"".join(tokens) + bytes(_GRAM - 1))
        owner_sizes = np.repeat(sizes, sizes)
        inside = np.arange(len(slots)) - np.repeat(starts, sizes) + _GRAM <= owner_sizes
        self._table = np.full(1 << _TABLE_BITS, _GRAM - 1, np.int32)
        np.maximum.at(self._table, slots[inside], owner_sizes[inside])

    def fewest_tokens(self, text: str) -> int:
        if self._composes and not text.isascii():
            if _MANY_MARKS.search(text) and not unicodedata.is_normalized("NFC", text):
                return 0
            text = unicodedata.normalize("NFC", text)
        if len(text) < _GRAM:
            return 0
        longest = np.pad(self._table[_slots(text.encode())], _GRAM - 1, constant_values=_GRAM - 1)
        over_two = np.maximum(longest[1:], longest[:-1])
        return int(np.reciprocal(np.maximum(over_two[2:], over_two[:-2]), dtype=np.float32).sum())


def check_length(text: str, limit: int, longest: LongestTokens | None, count: Callable[[str], int]) -> None:
    """Refuse a text that surely has over `limit` tokens. `count` is exact, and some fifty times slower."""
    if longest:
        _check_sum((longest.fewest_tokens(block) - 2 for block in _blocks(text)), limit)
    if len(text) > _USUAL_CHARACTERS_PER_TOKEN * limit:  # So few texts that fit are encoded twice.
        _check_sum((count(block) - _TOKENS_PER_CUT for block in _blocks(text)), limit)


def _check_sum(counts: Iterator[int], limit: int) -> None:
    total = 0
    for count in counts:
        if (total := total + count) > limit:
            raise ContextOverflow(total, limit, exact=False)


def _blocks(text: str) -> Iterator[str]:
    return (text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK))


def _slots(data: bytes) -> NDArray[np.uint32]:
    """A hash of the four bytes that start at each place. A collision only weakens the bound."""
    grams: NDArray[np.uint32] = np.ndarray(len(data) - _GRAM + 1, np.uint32, data, strides=(1,))
    return (grams * np.uint32(0x9E3779B1)) >> np.uint32(32 - _TABLE_BITS)
