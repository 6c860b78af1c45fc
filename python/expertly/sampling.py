"""What a request asks of the sampler."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from expertly import _core
from expertly.arguments import filled, flag, whole
from expertly.errors import Error
from expertly.text.grammar import JsonGrammar

MAX_CHOICES = 1024
MAX_LOGPROBS = 1024
_SEED_STRIDE = 0x9E3779B97F4A7C15  # keeps one seed's choices apart from those of the seeds near it
_TEXT_OPTIONS = ("stop", "include_stop", "skip_special_tokens", "keep_token_ids")
_PENDING = {
    "logprobs_mode": ("raw", "raw_logprobs"),
    "return_ranks": (False,),
    "bad_words": ((), [], None),
    "return_candidates": (False,),
    **dict.fromkeys(("allowed_token_ids", "regex", "choice", "grammar"), (None,)),
    **dict.fromkeys(("reasoning", "thinking_token_budget", "cache_salt"), (None,)),
}
_NOT_NATIVE = (*_TEXT_OPTIONS, *_PENDING, "max_logprobs", "logprobs", "n", "json_schema", "matcher")
_MODES = {
    "raw": "raw",
    "tempered": "tempered",
    "processed": "processed",
    "raw_logprobs": "raw",
    "processed_logprobs": "processed",
}


def logprobs_mode(spelling: str) -> str:
    """Our name for a mode, which may be spelt as vLLM spells it."""
    if not isinstance(spelling, str) or spelling not in _MODES:
        raise Error(f"logprobs_mode is {spelling!r:.100}, and must be one of {', '.join(_MODES)}")
    return _MODES[spelling]


@runtime_checkable
class TokenMatcher(Protocol):
    """Steers one completion. If either call raises, that completion alone ends with an error."""

    def mask(self) -> NDArray[np.int32]:
        """Bit `t % 32` of word `t // 32` allows token t next."""

    def accept(self, token: int) -> None:
        """Takes each token but the last."""


@dataclass(slots=True)
class SamplingParams:
    """The order is bias, penalties, mask, temperature, top-k, top-p, min-p. docs/engine.md has each field."""

    max_tokens: int = 64  # 0 only reads the prompt
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: str | Sequence[str] | None = field(default_factory=list)
    ignore_eos: bool = False
    logprobs: int | None = None  # 0 for the sampled tokens' own; more adds that many of the likeliest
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
    max_logprobs: int = 20  # the cap on `logprobs` and `prompt_logprobs`
    return_ranks: bool = False
    return_candidates: bool = False
    allowed_token_ids: Collection[int] | None = None
    bad_words: Sequence[str] | None = ()
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # GBNF or Lark
    reasoning: Any = None
    thinking_token_budget: int | None = None
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        self._validate()

    def _validate(self) -> None:
        for name, neutral in _PENDING.items():
            if getattr(self, name) not in neutral:
                raise Error(f"{name} is not supported yet")
        self._native().validate()
        self._stop_strings()
        flag("include_stop", self.include_stop)
        flag("skip_special_tokens", self.skip_special_tokens)
        if not isinstance(self.keep_token_ids, list | tuple | set | frozenset):
            raise Error(f"keep_token_ids is {self.keep_token_ids!r:.100}, and must be a list or a set")
        for token in self.keep_token_ids:
            whole("an entry of keep_token_ids", token)
        if not 1 <= whole("n", self.n) <= MAX_CHOICES:
            raise Error(f"n is {self.n}, and must be 1 to {MAX_CHOICES}")
        if not isinstance(self.json_schema, Mapping | None):
            raise Error(f"json_schema is {self.json_schema!r:.100}, and must be a dict")
        if not (self.matcher is None or callable(self.matcher) or isinstance(self.matcher, TokenMatcher)):
            raise Error(f"matcher is {self.matcher!r}, and must have mask() and accept(), or make what has")
        if self.json_schema is not None and (self.matcher is not None or self.ignore_eos):
            raise Error("json_schema cannot be combined with matcher or ignore_eos")

    def _stop_strings(self) -> list[str]:
        stop = [self.stop] if isinstance(self.stop, str) else [] if self.stop is None else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise Error(f"stop is {self.stop!r}, and must be a list of strings that are not empty")
        return list(stop)

    def _new_matcher(self, grammar: Callable[[], JsonGrammar]) -> TokenMatcher | None:
        if self.json_schema is not None:
            return grammar().matcher(self.json_schema)
        return self.matcher() if callable(self.matcher) else self.matcher

    def _native(self, choice: int = 0) -> _core.SamplingParams:
        """For one of the `n` completions. Only the first scores the prompt."""
        values = {f.name: getattr(self, f.name) for f in fields(SamplingParams) if f.name not in _NOT_NATIVE}
        if self.seed is not None:
            values["seed"] = (whole("seed", self.seed, bits=65) + choice * _SEED_STRIDE) % 2**64
        if self.logit_bias is None:
            del values["logit_bias"]
        if choice > 0:
            del values["prompt_logprobs"]
        values["masked"] = self.json_schema is not None or self.matcher is not None
        return filled(_core.SamplingParams(), top_logprobs=whole("logprobs", self.logprobs or 0), **values)
