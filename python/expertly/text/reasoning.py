"""A reply's reasoning, as the engine must see it: stop strings pass over it, and a budget ends it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from expertly.errors import Error
from expertly.text.reply import ReplyParser
from expertly.text.stream import TextStream
from expertly.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from expertly.sampling import TokenMatcher

_FOREVER = 2**31 - 1


@dataclass(frozen=True)
class Reasoning:
    """How the replies to one prompt reason. They all share it."""

    tokenizer: Tokenizer = field(repr=False)
    parser: Callable[[], ReplyParser] = field(repr=False)
    marker_ids: frozenset[int]  # the special tokens that the parser must see
    closing_ids: tuple[int, ...]

    def budget(self, tokens: int, vocab_size: int, matcher: TokenMatcher | None = None) -> TokenMatcher:
        """Steers one reply as `matcher` does, and closes its reasoning after that many tokens of it."""
        if tokens < 0:
            raise Error(f"thinking_token_budget is {tokens}, and cannot be negative")
        if max(self.closing_ids) >= vocab_size:
            raise Error(f"the tokens that end reasoning are outside the vocabulary of {vocab_size}")
        return _Budget(self, tokens, vocab_size, matcher)

    def splitter(self) -> Splitter:
        return Splitter(self)

    def stream(self) -> TextStream:
        """Makes the text that a parser reads."""
        return TextStream(self.tokenizer, [], keep=self.marker_ids)


class Splitter:
    """Divides one reply's text where its answer begins. That text may lack the markers that say where."""

    def __init__(self, reasoning: Reasoning) -> None:
        self._parser, self._stream = reasoning.parser(), reasoning.stream()
        self._undecided: deque[tuple[str, str]] = deque()  # each token's text, to the parser and as shown
        self._decided = 0

    def push(self, token: int | None, shown: str) -> tuple[str, str | None]:
        """Text from before the answer, and the answer's start once that is known. None ends the reply."""
        seen = self._stream.flush() if token is None else self._stream.push(token)
        self._parser.push(seen, last=token is None)
        self._undecided.append((seen, shown))
        before, undecided = [], self._undecided
        while undecided and self._decided + len(undecided[0][0]) <= self._parser.before_answer:
            seen, shown = undecided.popleft()
            self._decided += len(seen)
            before.append(shown)
        if not self._parser.answering and token is not None:
            return "".join(before), None
        rest, cut = "".join(shown for _, shown in undecided), self._parser.before_answer - self._decided
        return "".join(before) + rest[:cut], rest[cut:]


class _Budget:
    def __init__(
        self, reasoning: Reasoning, tokens: int, vocab_size: int, inner: TokenMatcher | None
    ) -> None:
        self._parser, self._stream = reasoning.parser(), reasoning.stream()
        self._parser.push("")
        self._closing, self._closed = reasoning.closing_ids, 0  # with how many of them have just come
        self._left = tokens
        self._inner = inner
        self._all = np.full((vocab_size + 31) // 32, -1, np.int32)

    @property
    def free_tokens(self) -> int:
        """How many of the next tokens surely need no mask."""
        if self._inner is not None:
            return 0
        return _FOREVER if self._parser.answering else min(max(self._left, 0), _FOREVER)

    def mask(self) -> NDArray[np.int32]:
        allowed = self._all if self._inner is None else self._inner.mask()
        if self._left > 0 or self._parser.answering or not (self._parser.thinking or self._closed):
            return allowed
        word, bit = divmod(self._closing[self._closed], 32)
        forced = np.zeros_like(allowed)
        forced[word] = allowed[word] & (np.int32(1) << np.int32(bit))
        return forced if forced[word] else allowed  # A grammar first finishes a character that is begun.

    def accept(self, token: int) -> None:
        if self._inner is not None:
            self._inner.accept(token)
        if self._parser.answering:
            return
        thinking = self._parser.thinking
        if self._closed and token == self._closing[self._closed]:
            self._closed += 1
        else:
            self._closed = int(thinking and token == self._closing[0])
        self._closed %= len(self._closing)
        self._left -= thinking
        self._parser.push(self._stream.push(token))
