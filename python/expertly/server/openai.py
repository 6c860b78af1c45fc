"""What OpenAI's two generating routes share. Extensions have vLLM's names."""

import base64
import io
import time
from abc import abstractmethod
from collections.abc import Iterator
from json.encoder import encode_basestring_ascii
from typing import ClassVar

import numpy as np

from expertly.outputs import Piece, Result
from expertly.sampling import SamplingParams
from expertly.server.body import Body, Hints, Neutral, refuse
from expertly.server.exchange import Exchange, Score, by_completion, prompt_scores
from expertly.server.model import Model
from expertly.server.vllm_fields import GenerationFields
from expertly.server.wire import Json, event


class StreamOptions(Body):
    HINTS = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAiRequest(GenerationFields):
    HINTS: ClassVar[Hints] = ("prediction", "usage", "return_weight_versions")
    NEUTRAL: ClassVar[Neutral] = {"return_hidden_states": False, "routed_experts_prompt_start": 0}

    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    best_of: int | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_routed_experts: bool = False
    no_stop_trim: bool = False  # SGLang's name for include_stop_str_in_output

    def sampling(self) -> Json:
        if self.stream and self.prompt_logprobs is not None:
            refuse("prompt_logprobs", "cannot be combined with stream")
        if self.best_of not in (None, 1 if self.n is None else self.n):
            refuse("best_of", f"is {self.best_of}, and this server supports only a best_of equal to n")
        return super().sampling() | {
            "max_tokens": self.max_tokens,
            "include_stop": self.include_stop_str_in_output or self.no_stop_trim,
            "prompt_logprobs": self.prompt_logprobs,
            "return_ranks": self.prompt_logprobs is not None,
            "return_experts": self.return_routed_experts,
        }


class Template:
    """A chunk that is rendered once, but for the strings that stand in `HOLE`."""

    HOLE = "\0"

    def __init__(self, chunk: Json) -> None:
        # The id and the model's name come before the choices, and might be spelt like a hole.
        head, key, choices = event(chunk).rpartition('"choices":')
        self._parts = choices.split(encode_basestring_ascii(self.HOLE))
        self._parts[0] = head + key + self._parts[0]

    def fill(self, text: str) -> str:
        return encode_basestring_ascii(text).join(self._parts)


class OpenAiExchange(Exchange):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, model: Model, request: OpenAiRequest, prompts: list[list[int]], sampling: SamplingParams
    ) -> None:
        self.model, self.request, self.sampling = model, request, sampling
        reply_id = f"{self.ID_PREFIX}-{request.request_id}"
        self.prompts = [*prompts]
        self.params = [sampling] * len(prompts)
        self.names = [(reply_id, request.request_id)] * len(prompts)
        self.streamed = request.stream
        self._final_usage = request.stream_options.include_usage
        self._running_usage = request.stream_options.continuous_usage_stats and self._final_usage
        kind = self.CHUNK_OBJECT if self.streamed else self.OBJECT
        self._head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": model.name}
        self._tail: Json = {"usage": None} if self._final_usage else {}
        self._streamed_tokens = 0
        # Whether most chunks differ in their text alone.
        self.plain = sampling.logprobs is None and not (request.return_token_ids or self._running_usage)

    @abstractmethod
    def choice(self, pieces: list[Piece]) -> Json:
        """For the next pieces of one completion: all of them, unless it is streamed."""

    def whole(self, pieces: list[Piece]) -> Json:
        choices = map(self.choice, by_completion(pieces))  # each is made as it is written
        return self._head | {"choices": choices, "usage": self._usage()}

    def closing(self) -> str:
        return event(self._head | {"choices": [], "usage": self._usage()}) if self._final_usage else ""

    def chunk(self, choice: Json) -> Json:
        usage = {"usage": self._usage(self._streamed_tokens)} if self._running_usage else self._tail
        return self._head | {"choices": [choice]} | usage

    def common(self, pieces: list[Piece]) -> Json:
        """What the choices of both routes hold."""
        last = pieces[-1]
        ids = [piece.token_id for piece in pieces if piece.token_id is not None]
        self._streamed_tokens += len(ids)
        choice = self.bare_choice(last.index * self.sampling.n + last.choice)
        if self.request.return_token_ids:
            choice["token_ids"] = ids
        if last.finish_reason:
            completion = self.results[last.index].outputs[last.choice]
            stop = completion.stop_reason
            choice["finish_reason"] = last.finish_reason
            choice["stop_reason"] = None if stop in self.model.llm.info.end_tokens else stop
            choice["weight_versions"] = self.model.spans(completion.weight_versions)
            if completion.experts is not None and not len(completion.experts):  # aborted in the queue
                choice["routed_experts"] = None
            elif completion.experts is not None:
                experts = self.model.with_dense_layers(completion.experts)
                np.save(file := io.BytesIO(), experts.astype(np.uint16))
                choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return choice

    @staticmethod
    def bare_choice(index: int) -> Json:
        return {"index": index, "logprobs": None, "finish_reason": None}

    def token_name(self, token: int) -> str:
        return (
            f"token_id:{token}" if self.request.return_tokens_as_token_ids else self.model.token_text(token)
        )

    def ranked_prompt(self, result: Result) -> list[Json | None]:
        """vLLM's `prompt_logprobs`."""

        def entries(score: Score, own_rank: int | None) -> Iterator[tuple[int, float | None, int | None]]:
            yield score.token, score.logprob, own_rank
            yield from ((token, logprob, rank) for rank, (token, logprob) in enumerate(score.top.items(), 1))

        ranks = result.prompt_ranks or [None] * len(result.prompt_token_ids)
        return [
            None
            if score.logprob is None
            else {
                str(token): {"logprob": logprob, "rank": rank, "decoded_token": self.token_name(token)}
                for token, logprob, rank in entries(score, own_rank)
            }
            for score, own_rank in zip(prompt_scores(result), ranks, strict=True)
        ]

    def _usage(self, generated: int | None = None) -> Json:
        prompt = sum(len(result.prompt_token_ids) for result in self.results)
        if generated is None:
            generated = sum(len(output.token_ids) for result in self.results for output in result.outputs)
        cached = sum(result.outputs[0].cached_tokens for result in self.results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
