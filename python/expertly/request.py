"""One completion's way from the engine's events to pieces and a Result."""

from __future__ import annotations

import struct
from typing import TypeVar

import numpy as np

from expertly import _core
from expertly.outputs import Completion, Piece, Result
from expertly.sampling import SamplingParams, TokenMatcher
from expertly.text import TextStream

MAX_CANDIDATES = 1 << 25  # ids in one completion: 128 MiB
Score = TypeVar("Score")
_RUNNING, _STOP, _LENGTH = _core.Finish.running, _core.Finish.stop, _core.Finish.length


class Request:
    """Adds its completion to `result`."""

    def __init__(
        self,
        index: int,
        result: Result,
        params: SamplingParams,
        native: _core.SamplingParams,
        matcher: TokenMatcher | None,
        stream: TextStream | None,
        info: _core.ModelInfo,
    ) -> None:
        self.index = index
        self.choice = len(result.outputs)
        self.result = result
        self.params = native
        self.matcher = matcher
        self.unmasked_tokens = 0  # of the output, that the engine may draw with no mask
        self.ticket: int | None = None  # the engine's number for it
        self.completion = Completion(
            logprobs=None if params.logprobs is None else [],
            top_logprobs=[] if params.logprobs else None,
            ranks=[] if params.return_ranks else None,
            candidates=[] if params.return_candidates else None,
        )
        result.outputs.append(self.completion)
        # Whether most of its tokens can join the completion with a look at nothing but their text.
        self._simple = not (
            matcher is not None or params.logprobs or params.return_ranks or params.return_candidates
        )
        self._has_stop = bool(params.stop)
        self._shortcut: _core.Shortcut | None = None
        self._stream = stream
        self._include_stop = params.include_stop
        self._experts = bytearray() if params.return_experts else None
        self._candidate_count = 0
        self._info = info

    def deliver_to(self, inbox: _core.Inbox, pieces: bool, result: bool) -> None:
        """Without `pieces` the inbox gets only the last. Without `result` the completion may lack tokens."""
        self.inbox, self.gives_pieces, self._fills_result = inbox, pieces, result
        self.takes_runs = self._simple and not (pieces or self._has_stop)

    def add(self, event: _core.Generated) -> Piece:
        completion, stream = self.completion, self._stream
        token, logprob, finish, version = event.token, event.logprob, event.finish, event.weight_version
        if token < 0 and finish is not _LENGTH:
            return self.end(finish.name, event.error or None)
        if not completion.token_ids:
            self._begin(event)
        top = rank = candidates = None
        if completion.candidates is not None and token >= 0:
            candidates = np.frombuffer(event.candidates, np.int32).copy()
            self._candidate_count += len(candidates)
            if self._candidate_count > MAX_CANDIDATES:
                return self.end(
                    "error", f"return_candidates gave over {MAX_CANDIDATES} ids: lower top_k or top_p"
                )
            completion.candidates.append(candidates)
        if self._experts is not None:
            self._experts += event.experts
        if token < 0:  # max_tokens is 0
            return self.end("length")
        completion.token_ids.append(token)
        completion.weight_versions.append(version)
        if completion.logprobs is not None:
            completion.logprobs.append(logprob)
        if completion.top_logprobs is not None:
            completion.top_logprobs.append(top := dict(event.top_logprobs))
        if completion.ranks is not None:
            completion.ranks.append(rank := event.rank)

        text = stream.push(token) if stream and (finish is not _STOP or self._include_stop) else ""
        if finish is not _RUNNING or (stream and stream.stopped):
            text += self._finish(finish.name)
        reason = completion.finish_reason
        return Piece(
            self.index, token, text, reason, self.choice, logprob, top, version, None, rank, candidates
        )

    def extend(self, tokens: list[int], logprobs: bytes, versions: list[int], experts: bytes) -> None:
        """A run of tokens, with neither the completion's first nor its last. It gives no pieces."""
        completion = self.completion
        completion.token_ids += tokens
        completion.weight_versions += versions
        if completion.logprobs is not None:
            completion.logprobs += np.frombuffer(logprobs, np.float32).tolist()
        if self._experts is not None:
            self._experts += experts
        if self._stream:
            self._stream.extend(tokens)

    def shortcut(self) -> _core.Shortcut | None:
        """After a token: what can do the work of `add` for most of those that follow, with no Python."""
        completion, stream = self.completion, self._stream
        if self.takes_runs or not self._simple or (stream and not stream._is_plain):
            return None
        if self._shortcut is None:
            lists = completion.token_ids, completion.weight_versions, completion.logprobs
            texts = stream._emitted if stream else None
            self._shortcut = _core.Shortcut(
                self.index,
                self.choice,
                stream._shortcut() if stream else None,
                self.inbox if self.gives_pieces else None,
                _core.CompletionLists(*lists, texts, self._experts) if self._fills_result else None,
            )
        return self._shortcut

    def end(self, reason: str, error: str | None = None) -> Piece:
        """The last piece of a completion that is cut short."""
        self.completion.error = error
        return Piece(self.index, None, self._finish(reason), reason, self.choice, error=error)

    def _begin(self, event: _core.Generated) -> None:
        def aligned(scores: list[Score]) -> list[Score | None]:
            return [*[None] * (len(self.result.prompt_token_ids) - len(scores)), *scores]

        self.completion.cached_tokens = event.cached_tokens
        self.completion.queue_seconds = event.queue_seconds
        if self.params.prompt_logprobs is not None:
            self.result.prompt_logprobs = aligned(event.prompt_logprobs)
            if self.params.return_ranks:
                self.result.prompt_ranks = aligned(event.prompt_ranks)
        if self.params.prompt_logprobs:
            tops = [dict(struct.iter_unpack("if", packed)) for packed in event.prompt_top_logprobs]
            self.result.prompt_top_logprobs = aligned(tops)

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
