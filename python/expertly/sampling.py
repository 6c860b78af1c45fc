"""What a request asks of the sampler."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from expertly import _core
from expertly.arguments import filled, flag, whole
from expertly.errors import Error
from expertly.text import Constraint, Reasoning

MAX_CHOICES = 1024
MAX_LOGPROBS = 1024
MAX_BAD_WORD_CHARACTERS = 1 << 14  # bounds the tokenising; the core limits the tokens
_SEED_STRIDE = 0x9E3779B97F4A7C15  # keeps one seed's choices apart from those of the seeds near it
_CONSTRAINTS = {"json_schema": "json", "regex": "regex", "choice": "choice", "grammar": "grammar"}
_MODES = {
    "raw": "raw",
    "tempered": "tempered",
    "processed": "processed",
    "raw_logprobs": "raw",
    "processed_logprobs": "processed",
}
_AS_IN_THE_CORE = (
    *("max_tokens", "min_tokens", "ignore_eos", "stop_token_ids"),
    *("temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("prompt_logprobs_start", "return_experts", "return_ranks", "return_candidates"),
)


def logprobs_mode(spelling: str) -> str:
    """Our name for a mode, which may be spelt as vLLM spells it."""
    if not isinstance(spelling, str) or spelling not in _MODES:
        raise Error(f"logprobs_mode is {spelling!r:.100}, and must be one of {', '.join(_MODES)}")
    return _MODES[spelling]


@runtime_checkable
class TokenMatcher(Protocol):
    """Steers one completion. If either call raises, that completion alone ends with an error.

    The engine's thread calls it. It may also have `free_tokens`, the number of next tokens that need no
    mask. They are drawn at full speed.
    """

    def mask(self) -> NDArray[np.int32]:
        """Bit `t % 32` of word `t // 32` allows token t next."""

    def accept(self, token: int) -> None:
        """Takes each token but the last."""


@dataclass(slots=True)
class SamplingParams:
    """The order is bias, penalties, mask, temperature, top-k, top-p, min-p. docs/engine.md has each field."""

    max_tokens: int = 64  # 0 only reads the prompt
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: str | Sequence[str] | None = field(default_factory=list)
    ignore_eos: bool = False
    logprobs: int | None = None  # 0 for the sampled tokens' own; more adds that many top tokens
    return_experts: bool = False
    _: KW_ONLY
    stop_token_ids: Sequence[int] = ()
    n: int = 1
    min_p: float = 0.0
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    prompt_logprobs: int | None = None  # as `logprobs`
    prompt_logprobs_start: int = 0
    json_schema: Mapping[str, Any] | None = None
    matcher: TokenMatcher | Callable[[], TokenMatcher] | None = None
    include_stop: bool = False  # leaves the stop string or the end token in the text
    skip_special_tokens: bool = True
    keep_token_ids: Collection[int] = ()  # special tokens that are not skipped
    logprobs_mode: str = "raw"  # or "tempered", or "processed"
    max_logprobs: int = 20  # caps `logprobs` and `prompt_logprobs`; -1 is MAX_LOGPROBS
    return_ranks: bool = False
    return_candidates: bool = False
    allowed_token_ids: Collection[int] | None = None
    bad_words: Sequence[str] | None = ()
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # GBNF or Lark
    reasoning: Reasoning | None = None  # a chat reply's; stop strings pass over it
    thinking_token_budget: int | None = None  # -1 is None
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        self._validate()

    def _validate(self) -> None:
        self._native().validate()
        self._stop_strings()
        flag("include_stop", self.include_stop)
        flag("skip_special_tokens", self.skip_special_tokens)
        _token_ids("keep_token_ids", self.keep_token_ids)
        if not 1 <= whole("n", self.n) <= MAX_CHOICES:
            raise Error(f"n is {self.n}, and must be 1 to {MAX_CHOICES}")
        if (characters := sum(map(len, self._bad_words()))) > MAX_BAD_WORD_CHARACTERS:
            raise Error(f"bad_words has {characters} characters, and may have {MAX_BAD_WORD_CHARACTERS}")
        if not isinstance(self.reasoning, Reasoning | None):
            raise Error(f"reasoning is {self.reasoning!r:.100}, and must come from expertly.text.Chat")
        self._validate_masks()

    def _validate_masks(self) -> None:
        """Two masks could leave no token in mid-generation, so they are refused now."""
        if not isinstance(self.json_schema, Mapping | None):
            raise Error(f"json_schema is {self.json_schema!r:.100}, and must be a dict")
        if not (self.matcher is None or callable(self.matcher) or isinstance(self.matcher, TokenMatcher)):
            raise Error(f"matcher is {self.matcher!r}, and must have mask() and accept(), or make what has")
        if len(masks := self._masks()) > 1:
            raise Error(f"{masks[0]} cannot be combined with {masks[1]}")
        if self._constraint() and self.ignore_eos:
            raise Error(f"{masks[0]} cannot be combined with ignore_eos")
        if self._thinking_budget() is not None and self.allowed_token_ids is not None:
            raise Error("thinking_token_budget cannot be combined with allowed_token_ids")

    def _masks(self) -> list[str]:
        names = (*_CONSTRAINTS, "matcher", "allowed_token_ids")
        return [name for name in names if getattr(self, name) is not None]

    def _stop_strings(self) -> list[str]:
        return _strings("stop", [self.stop] if isinstance(self.stop, str) else self.stop)

    def _bad_words(self) -> list[str]:
        return _strings("bad_words", self.bad_words)

    def _constraint(self) -> Constraint | None:
        given = {
            kind: value for name, kind in _CONSTRAINTS.items() if (value := getattr(self, name)) is not None
        }
        return Constraint(**given) if given else None

    def _thinking_budget(self) -> int | None:
        if self.thinking_token_budget is None:
            return None
        if (budget := whole("thinking_token_budget", self.thinking_token_budget)) < -1:
            raise Error(f"thinking_token_budget is {budget}, and must be 0 or more, or -1 for no limit")
        return None if budget == -1 else budget

    def _native(self, choice: int = 0) -> _core.SamplingParams:
        """For one of the `n` completions, less its mask and bad words. Only the first scores the prompt."""
        values = {name: getattr(self, name) for name in _AS_IN_THE_CORE}
        cap = whole("max_logprobs", self.max_logprobs)
        values["max_logprobs"] = MAX_LOGPROBS if cap == -1 else cap
        values["logprobs_mode"] = _core.LogprobsMode[logprobs_mode(self.logprobs_mode)]
        if self.logprobs is not None:
            values["top_logprobs"] = whole("logprobs", self.logprobs)
        if self.seed is not None:
            values["seed"] = (whole("seed", self.seed, bits=65) + choice * _SEED_STRIDE) % 2**64
        if self.logit_bias is not None:
            values["logit_bias"] = self.logit_bias
        if self.allowed_token_ids is not None:
            values["allowed_token_ids"] = _token_ids("allowed_token_ids", self.allowed_token_ids)
        if self.cache_salt is not None:
            values["cache_salt"] = self.cache_salt
        if choice == 0:
            values["prompt_logprobs"] = self.prompt_logprobs
        return filled(_core.SamplingParams(), **values)


def _strings(name: str, texts: object) -> list[str]:
    if texts is None:
        return []
    if (
        isinstance(texts, Sequence)
        and not isinstance(texts, str)
        and all(isinstance(text, str) and text for text in texts)
    ):
        return list(texts)
    raise Error(f"{name} is {texts!r:.200}, and must be a list of strings that are not empty")


def _token_ids(name: str, ids: Any) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(ids, list | tuple | set | frozenset | range):
        raise Error(f"{name} is {ids!r:.100}, and must be a list or a set")
    if set(map(type, ids)) <= {int}:
        return list(ids)  # the usual case, with no Python call for each token
    return [whole(f"an entry of {name}", token) for token in ids]
