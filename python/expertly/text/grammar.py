"""Which tokens may come next, if a reply is to fit a constraint. llguidance does the work."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from expertly.errors import Error
from expertly.text.constraint import Constraint, as_constraint
from expertly.text.schema import MAX_CHARACTERS, MAX_SUBSCHEMAS
from expertly.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

# The model spells even a forced text as it likes, so llguidance never needs to encode.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# llguidance's defaults would end a reply midway at some 500 optional properties. Each needs four items.
_LIMITS: dict[str, Any] = {"max_items_in_row": 16 * MAX_SUBSCHEMAS, "step_max_items": 250 * MAX_SUBSCHEMAS}
# A marker is a whole tag, but for DeepSeek's DSML, which is part of one.
_MARKER = re.compile(r"(<(?!/?\uff5cDSML)[^<>]*>|\[\w+\]|\uff5cDSML\uff5c)")


class Matcher:
    """One reply's place in a grammar. It serves one thread at a time."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._words = (vocab_size + 31) // 32
        self._vocab_size = vocab_size

    def fork(self) -> Matcher:
        """An independent copy, for a small part of the cost of compiling."""
        return Matcher(self._matcher.deep_copy(), self._vocab_size)

    def mask(self) -> NDArray[np.int32]:
        """Bit `t % 32` of word `t // 32` allows token t. An end token is allowed once the reply is whole."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32, self._words).copy()
        if self._matcher.is_error():
            raise Error(f"the constraint cannot be enforced: {_reason(self._matcher)}")
        return mask

    def accept(self, token: int) -> None:
        if not 0 <= token < self._vocab_size:
            raise Error(f"token {token} is outside the vocabulary of {self._vocab_size}")
        if not self._matcher.consume_token(int(token)):
            raise Error(f"token {token} does not fit the constraint: {_reason(self._matcher)}")


class JsonGrammar:
    """A vocabulary, indexed for matching. Make one for each model; any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Iterable[int]) -> None:
        try:
            import llguidance
        except ImportError:
            raise Error("enforcing JSON needs llguidance: pip install 'expertly[json]'") from None
        ends = sorted({int(token) for token in end_tokens})
        if not ends or ends[0] < 0 or ends[-1] >= vocab_size:
            raise Error(f"enforcing JSON needs end tokens in a vocabulary of {vocab_size}, not {ends}")
        self._vocab_size = vocab_size
        self._markers = {text: i for text, i in tokenizer.markers.items() if i < vocab_size}

        # To llguidance, a token that starts with 0xFF is no text. So no marker appears inside a string.
        tokens = [tokenizer.token_bytes(i) for i in range(vocab_size)]
        for i in (*self._markers.values(), *ends):
            tokens[i] = b"\xff<[%d]>" % i
        vocabulary = SimpleNamespace(tokens=tokens, eos_token_id=ends[0], bos_token_id=None)
        self._tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(vocabulary),
            eos_token=ends,
            slices=llguidance.LLTokenizer.json_slices(),
        )

    def matcher(self, schema: Constraint | Mapping[str, Any] | None) -> Matcher:
        """For a reply that fits a constraint or a JSON schema. With neither, any JSON object."""
        return self.compile(f"start: {as_constraint(schema).rule()}")

    def compile(self, lark: str) -> Matcher:
        """For a grammar in llguidance's Lark. Its limits bound the cost of this and of each mask."""
        from llguidance import LLMatcher, LLParserLimits

        if len(lark) > 2 * MAX_CHARACTERS:
            raise Error(
                f"the JSON schemas make a grammar of {len(lark)} characters, over {2 * MAX_CHARACTERS}"
            )
        limits = LLParserLimits(verbose_errors=False, **_LIMITS)
        native = LLMatcher(self._tokenizer, _OPTIONS + lark, log_level=0, limits=limits)
        warnings = [] if native.is_error() else native.get_grammar_warnings()
        if warning := next((text for text in warnings if "oneOf" not in text), None):  # See `schema_rule`.
            raise Error(f"the constraint cannot be enforced: {warning:.300}")
        matcher = Matcher(native, self._vocab_size)
        matcher.mask()  # Fail now, rather than once the request runs.
        return matcher

    def literal(self, text: str) -> str:
        """The Lark expression for `text`, in which each marker is its token."""
        terms = []
        for is_marker, pieces in groupby(filter(None, _MARKER.split(text)), self._markers.__contains__):
            if is_marker:
                terms += [f"<[{self._markers[marker]}]>" for marker in pieces]
            else:
                terms.append(json.dumps("".join(pieces), ensure_ascii=False))
        return " ".join(terms) or '""'


def _reason(matcher: LLMatcher) -> str:
    """Less llguidance's advice, which names options that no caller can set."""
    error = matcher.get_error().partition("\n")[0]
    if "coerce_one_of" in error:
        return "the branches of a oneOf may overlap: use anyOf, or give each a property with its own const"
    if "limits." in error:
        return "it is too complex"
    return error[:300]
