"""One completion's way from the engine's events to pieces and a Result."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from expertly import _core
from expertly.errors import Error
from expertly.outputs import Completion, Piece, Result
from expertly.sampling import SamplingParams, TokenMatcher
from expertly.text import TextStream, Tokenizer

Score = TypeVar("Score")
_RUNNING, _STOP, _LENGTH = _core.Finish.running, _core.Finish.stop, _core.Finish.length


class Request:
    """Adds its completion to `result`."""

    def __init__(
        self,
        index: int,
        result: Result,
        params: SamplingParams,
        matcher: TokenMatcher | None,
        tokenizer: Tokenizer | None,
        info: _core.ModelInfo,
    ) -> None:
        stop = params._stop_strings()
        if stop and tokenizer is None:
            raise Error(f"stop is {stop!r}, but the model has no tokenizer; use stop_token_ids")
        self.index = index
        self.choice = len(result.outputs)
        self.result = result
        self.params = params._native(self.choice)
        self.matcher = matcher
        self.ticket: int | None = None  # the engine's number for it
        self.completion = Completion(
            logprobs=None if params.logprobs is None else [], top_logprobs=[] if params.logprobs else None
        )
        result.outputs.append(self.completion)
        self._stream: TextStream | None = None
        if tokenizer:
            keep, skip = params.keep_token_ids, params.skip_special_tokens
            prompt = result.prompt_token_ids
            self._stream = TextStream(tokenizer, prompt, stop, keep=keep, skip_special_tokens=skip)
        self._include_stop = params.include_stop
        self._experts = bytearray() if params.return_experts else None
        self._info = info

    def add(self, event: _core.Generated) -> Piece:
        completion, stream = self.completion, self._stream
        token, logprob, finish, version = event.token, event.logprob, event.finish, event.weight_version
        if token < 0 and finish is not _LENGTH:
            return self.end(finish.name, event.error or None)
        if not completion.token_ids:
            self._begin(event)
        if self._experts is not None:
            self._experts += event.experts
        if token < 0:  # max_tokens is 0
            return self.end("length")
        completion.token_ids.append(token)
        completion.weight_versions.append(version)
        if completion.logprobs is not None:
            completion.logprobs.append(logprob)
        top = None
        if completion.top_logprobs is not None:
            completion.top_logprobs.append(top := dict(event.top_logprobs))

        text = stream.push(token) if stream and (finish is not _STOP or self._include_stop) else ""
        if finish is not _RUNNING or (stream and stream.stopped):
            text += self._finish(finish.name)
        return Piece(self.index, token, text, completion.finish_reason, self.choice, logprob, top, version)

    def end(self, reason: str, error: str | None = None) -> Piece:
        """The last piece of a completion that is cut short."""
        self.completion.error = error
        return Piece(self.index, None, self._finish(reason), reason, self.choice, error=error)

    def _begin(self, event: _core.Generated) -> None:
        def aligned(scores: list[Score]) -> list[Score | None]:
            return [*[None] * (len(self.result.prompt_token_ids) - len(scores)), *scores]

        self.completion.cached_tokens = event.cached_tokens
        if self.params.prompt_logprobs is not None:
            self.result.prompt_logprobs = aligned(event.prompt_logprobs)
        if self.params.prompt_logprobs:
            self.result.prompt_top_logprobs = aligned([dict(top) for top in event.prompt_top_logprobs])

    def _finish(self, reason: str) -> str:
        completion, stream = self.completion, self._stream
        held_back = stream.flush() if stream else ""
        completion.text = stream.text if stream else ""
        if stream and stream.stopped and reason not in ("abort", "error"):
            reason, completion.stop_reason = "stop", stream.stop_string
            if self._include_stop:
                held_back += stream.stop_string
                completion.text += stream.stop_string
        elif reason == "stop":
            completion.stop_reason = completion.token_ids[-1]
        completion.finish_reason = reason
        if self._experts is not None:
            ids = np.frombuffer(self._experts, np.uint16).astype(np.int32)
            if moe := self._info.moe:
                completion.experts = ids.reshape(-1, self._info.moe_layers, moe.routing.top_k)
            else:
                tokens = len(self.result.prompt_token_ids) + len(completion.token_ids[:-1])
                completion.experts = ids.reshape(tokens, 0, 0)
        return held_back
