"""One prompt's way from the engine's tokens to a Result."""

from __future__ import annotations

import numpy as np

from expertly import _core
from expertly.errors import Error
from expertly.options import SamplingParams
from expertly.outputs import Completion, Piece, Result
from expertly.text import TextStream, Tokenizer


class Request:
    def __init__(
        self,
        index: int,
        result: Result,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        info: _core.ModelInfo,
    ) -> None:
        if not isinstance(params, SamplingParams):
            raise Error(f"params is {params!r}, and must be an expertly.SamplingParams")
        stop = params.stop_strings()
        if stop and tokenizer is None:
            raise Error(f"stop is {stop!r}, but the model has no tokenizer; use stop_token_ids")
        self.result = result
        self.params = params.native()
        self._index = index
        self._stream = TextStream(tokenizer, result.prompt_token_ids, stop) if tokenizer else None
        self._completion = Completion(
            logprobs=None if params.logprobs is None else [], top_logprobs=[] if params.logprobs else None
        )
        result.outputs.append(self._completion)
        self._info = info
        self._experts: list[int] | None = [] if params.return_experts else None

    def add(self, generated: _core.Generated) -> Piece:
        completion, stream = self._completion, self._stream
        token, finish = generated.token, generated.finish
        completion.token_ids.append(token)
        if completion.logprobs is not None:
            completion.logprobs.append(generated.logprob)
        if completion.top_logprobs is not None:
            completion.top_logprobs.append(dict(generated.top_logprobs))
        if self._experts is not None:
            self._experts += generated.experts

        text = stream.push(token) if stream and finish is not _core.Finish.stop else ""
        if finish is not _core.Finish.running or (stream and stream.stopped):
            text += self._finish(finish)
        return Piece(self._index, token, text, completion.finish_reason)

    def _finish(self, finish: _core.Finish) -> str:
        completion, stream = self._completion, self._stream
        held_back = stream.flush() if stream else ""
        completion.text = stream.text if stream else ""
        completion.finish_reason = "stop" if stream and stream.stopped else finish.name
        if self._experts is not None:
            tokens = len(self.result.prompt_token_ids) + len(completion.token_ids) - 1
            shape = (tokens, self._info.moe_layers, self._info.moe.routing.top_k if self._info.moe else 0)
            completion.experts = np.array(self._experts, np.int32).reshape(shape)
        return held_back
