"""From a caller's prompts and params to requests: checking, tokenising and compiling constraints."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from functools import cached_property
from typing import Any

from expertly import _core
from expertly.arguments import whole
from expertly.errors import Error
from expertly.offload import SMALL
from expertly.outputs import Result
from expertly.request import Request
from expertly.sampling import SamplingParams, TokenMatcher
from expertly.text import Chat, ContextOverflow, JsonGrammar, Matcher, Reasoning, TextStream, Tokenizer

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


class Admission:
    """It never calls the engine, so any thread may use it while the engine runs."""

    def __init__(self, tokenizer: Tokenizer | None, info: _core.ModelInfo, max_context: int) -> None:
        self.tokenizer = tokenizer
        self.info = info
        self.max_context = max_context

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.require_tokenizer())

    @cached_property
    def grammar(self) -> JsonGrammar:
        """Compiles constraints. The first use indexes the vocabulary."""
        return JsonGrammar(self.require_tokenizer(), self.info.vocab_size, self.info.end_tokens)

    @cached_property
    def turn_ends(self) -> list[int]:
        """The tokens that end a chat reply besides `info.end_tokens`, even if the configs name no end."""
        tokens = self.chat.stop_token_ids | {self.require_tokenizer().eos_token_id}
        return sorted(token for token in tokens if token is not None and token not in self.info.end_tokens)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise Error(
                "the model has no tokenizer (tokenizer.json or tiktoken.model), so it takes token ids only"
            )
        return self.tokenizer

    def token_ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            ids = self.require_tokenizer().encode(prompt, limit=self.max_context)
        else:
            ids = _listed("a prompt", prompt)
        if len(ids) > self.max_context:
            raise ContextOverflow(len(ids), self.max_context)
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self.info.vocab_size:
            return ids  # the usual case, with no Python call for each token
        return [whole("token id", token) for token in ids]

    def requests(self, prompts: Prompt | Sequence[Prompt], params: Params) -> list[Request]:
        batch = [prompts] if isinstance(prompts, str) else _listed("prompts", prompts)
        if batch and isinstance(batch[0], numbers.Number):
            batch = [batch]
        each = _one_for_each(params, len(batch))
        distinct = {id(own): own for own in each}
        compiled: dict[object, Matcher] = {}
        prepared = {key: _Prepared(self, own, compiled) for key, own in distinct.items()}
        requests: list[Request] = []
        for index, (prompt, own) in enumerate(zip(batch, each, strict=True)):
            ids = self.token_ids(prompt)
            if len(ids) == self.max_context and own.max_tokens > 0:
                raise _ContextFull(len(ids), self.max_context)
            result = Result(prompt if isinstance(prompt, str) else None, ids, [])
            requests += prepared[id(own)].requests(index, result)
        matchers = [id(matcher) for own in prepared.values() for matcher in own.callers_matchers]
        if len(set(matchers)) < len(matchers):
            raise Error("one matcher cannot serve several completions: pass a function that makes one")
        return requests

    def chat_params(self, prompts: list[list[int]], params: Params, continued: bool) -> list[SamplingParams]:
        """A reply ends at its dialect's own markers too, and its stop strings pass over its reasoning."""
        adapted = []
        for prompt, own in zip(prompts, _one_for_each(params, len(prompts)), strict=True):
            own._validate()
            if self.turn_ends and not own.ignore_eos:
                own = replace(own, stop_token_ids=[*own.stop_token_ids, *self.turn_ends])
            if own.reasoning is None and (own._stop_strings() or own._thinking_budget() is not None):
                own = replace(own, reasoning=self.chat.reasoning(prompt, continued))
            adapted.append(own)
        return adapted


class _Prepared:
    """One SamplingParams, with the work that all its prompts and completions share done once."""

    def __init__(self, admission: Admission, params: SamplingParams, compiled: dict[object, Matcher]) -> None:
        params._validate()  # its fields may have been changed
        self._admission, self._params = admission, params
        self._stop = params._stop_strings()
        self._keep = set(params.keep_token_ids)
        if self._stop:
            if admission.tokenizer is None:
                raise Error(f"stop is {self._stop!r}, but the model has no tokenizer; use stop_token_ids")
            markers = admission.tokenizer.markers
            self._keep |= {markers[text] for text in self._stop if text in markers}  # or it would be skipped
        # A word's tokens depend on whether a space comes before it.
        words = {space + (word.lstrip() or word) for word in params._bad_words() for space in ("", " ")}
        self._bad_words = [admission.require_tokenizer().encode(word, False) for word in sorted(words)]
        self._budget = params._thinking_budget()
        self._compiled = None
        if constraint := params._constraint():
            key = tuple(map(id, vars(constraint).values()))  # params that differ only in a seed share it
            if key not in compiled:
                compiled[key] = admission.grammar.matcher(constraint)
            self._compiled = compiled[key]
        self.callers_matchers: list[TokenMatcher] = []

    def requests(self, index: int, result: Result) -> Iterator[Request]:
        params, prompt = self._params, result.prompt_token_ids
        reasoning = self._reasoning(prompt)
        for choice in range(params.n):
            matcher = self._matcher(reasoning)
            native = params._native(choice)
            native.masked, native.bad_words = matcher is not None, self._bad_words
            stream = self._stream(prompt, reasoning)
            yield Request(index, result, params, native, matcher, stream, self._admission.info)

    def _reasoning(self, prompt: list[int]) -> Reasoning | None:
        if self._compiled:
            return None  # a constraint holds from the first token, which leaves no room for any
        if self._params.reasoning is None and self._budget is not None:
            return self._admission.chat.reasoning(prompt)
        return self._params.reasoning

    def _matcher(self, reasoning: Reasoning | None) -> TokenMatcher | None:
        if self._compiled:
            return self._compiled.fork()
        own = self._params.matcher
        matcher = own() if callable(own) else own
        if matcher is not None:
            self.callers_matchers.append(matcher)
        if reasoning is None or self._budget is None:
            return matcher
        return reasoning.budget(self._budget, self._admission.info.vocab_size, matcher)

    def _stream(self, prompt: list[int], reasoning: Reasoning | None) -> TextStream | None:
        if (tokenizer := self._admission.tokenizer) is None:
            return None
        skip = self._params.skip_special_tokens
        return TextStream(
            tokenizer, prompt, self._stop, keep=self._keep, skip_special_tokens=skip, reasoning=reasoning
        )


class _ContextFull(ContextOverflow):
    def __str__(self) -> str:
        return (
            f"the prompt has {self.tokens} tokens, which fills the context of {self.limit} "
            "and leaves no room to generate"
        )


def work_of(prompts: object, params: object) -> int:
    """Roughly the characters and tokens that `Admission.requests` would handle, for choosing a thread."""
    if isinstance(prompts, list | tuple) and prompts and not isinstance(prompts[0], numbers.Number):
        size = sum(map(_size, prompts))
    else:
        size = _size(prompts)
    each = [
        own
        for own in (params if isinstance(params, Sequence) else [params])
        if isinstance(own, SamplingParams)
    ]
    size += sum(_size(own.allowed_token_ids) for own in each)
    compiles = any(own._masks() and own.allowed_token_ids is None for own in each)
    return size * max((whole("n", own.n) for own in each), default=1) + compiles * SMALL


def _size(items: object) -> int:
    if (shape := getattr(items, "shape", None)) is not None:
        return math.prod(shape)
    return len(items) if isinstance(items, Sized) else 0


def _one_for_each(params: Params, count: int) -> list[SamplingParams]:
    params = SamplingParams() if params is None else params
    each = list(params) if isinstance(params, Sequence) else [params] * count
    if len(each) != count:
        raise Error(f"there are {count} prompts and {len(each)} sets of params")
    for own in each:
        if not isinstance(own, SamplingParams):
            raise Error(f"params is {own!r:.200}, and must be an expertly.SamplingParams")
    return each


def _listed(name: str, items: Any) -> list[Any]:
    items = items.tolist() if hasattr(items, "tolist") else items
    if not isinstance(items, Iterable) or isinstance(items, bytes | Mapping):
        raise Error(f"{name} must be text or a list, and is a {type(items).__name__}")
    return list(items)
