"""What OpenAI's two generating routes share. Extensions have vLLM's names."""

import base64
import io
import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from json.encoder import encode_basestring_ascii
from typing import ClassVar

import numpy as np

from expertly.llm import Prompt
from expertly.outputs import Piece, Result
from expertly.sampling import SamplingParams
from expertly.server.exchange import Exchange, Score, by_completion, prompt_scores
from expertly.server.fields import Fields, take_sampling
from expertly.server.model import Model
from expertly.server.wire import Json, Refusal, event

_HARMLESS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "priority",
    "spaces_between_special_tokens",
)
_NEUTRAL = {"use_beam_search": False, "length_penalty": 1, "bad_words": []}


class Template:
    """A chunk that is rendered once, but for the string that stands in `HOLE`."""

    HOLE = "\0"

    def __init__(self, chunk: Json) -> None:
        self._before, _, self._after = event(chunk).rpartition(encode_basestring_ascii(self.HOLE))

    def fill(self, text: str) -> str:
        return f"{self._before}{encode_basestring_ascii(text)}{self._after}"


class OpenAiExchange(Exchange):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    NEUTRAL: ClassVar[Json]

    def __init__(self, model: Model, body: object) -> None:
        fields = Fields(body)
        require_model(model, fields.take("model", str, "") or model.name)
        self.model = model
        self.streamed = fields.take("stream", bool, False)
        options = fields.nested("stream_options")
        self._final_usage = options.take("include_usage", bool, False)
        self._running_usage = options.take("continuous_usage_stats", bool, False) and self._final_usage
        options.finish(harmless=["include_obfuscation"])
        self.with_token_ids = fields.take("return_token_ids", bool, False)
        self._tokens_as_ids = fields.take("return_tokens_as_token_ids", bool, False)
        self.prompt_logprobs = fields.take("prompt_logprobs", int)
        if self.streamed and self.prompt_logprobs is not None:
            fields.refuse("prompt_logprobs", "cannot be combined with stream")
        request_id = fields.take("request_id", str) or secrets.token_hex(12)
        if len(request_id) > 256:
            fields.refuse("request_id", f"has {len(request_id)} characters, and may have 256")

        seed = fields.take("seed", int)
        sampling: Json = take_sampling(fields) | {
            "seed": None if seed == -1 else seed,
            "min_tokens": fields.take("min_tokens", int, 0),
            "include_stop": fields.take("include_stop_str_in_output", bool, False),
            "return_experts": fields.take("return_routed_experts", bool, False),
            "prompt_logprobs": self.prompt_logprobs,
        }
        self.prompts = self.read(fields, sampling)
        self.sampling = SamplingParams(**sampling)
        fields.finish(_HARMLESS, _NEUTRAL | self.NEUTRAL | {"best_of": self.sampling.n})

        reply_id = f"{self.ID_PREFIX}-{request_id}"
        self.params = [self.sampling] * len(self.prompts)
        self.names = [(reply_id, request_id)] * len(self.prompts)
        kind = self.CHUNK_OBJECT if self.streamed else self.OBJECT
        self._head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": model.name}
        self._tail: Json = {"usage": None} if self._final_usage else {}
        self._streamed_tokens = 0
        # Whether most chunks differ in their text alone.
        self.plain = self.sampling.logprobs is None and not (self.with_token_ids or self._running_usage)

    @abstractmethod
    def read(self, fields: Fields, sampling: Json) -> list[Prompt]:
        """Takes the route's own fields, and adds to the arguments of SamplingParams."""

    @abstractmethod
    def choice(self, pieces: list[Piece]) -> Json:
        """For the next pieces of one completion: all of them, unless it is streamed."""

    def whole(self, pieces: list[Piece]) -> Json:
        choices = [self.choice(own) for own in by_completion(pieces)]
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
        if self.with_token_ids:
            choice["token_ids"] = ids
        if last.finish_reason:
            completion = self.results[last.index].outputs[last.choice]
            stop = completion.stop_reason
            choice["finish_reason"] = last.finish_reason
            choice["stop_reason"] = None if stop in self.model.llm.info.end_tokens else stop
            choice["weight_versions"] = self.model.spans(completion.weight_versions)
            if completion.experts is not None:
                experts = self.model.with_dense_layers(completion.experts)
                np.save(file := io.BytesIO(), experts.astype(np.uint16))
                choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return choice

    @staticmethod
    def bare_choice(index: int) -> Json:
        return {"index": index, "logprobs": None, "finish_reason": None}

    def token_name(self, token: int) -> str:
        return f"token_id:{token}" if self._tokens_as_ids else self.model.token_text(token)

    def ranked_prompt(self, result: Result) -> list[Json | None]:
        """vLLM's `prompt_logprobs`. A token that is not among the likeliest has no rank."""

        def entries(score: Score) -> Iterator[tuple[int, float | None, int | None]]:
            yield score.token, score.logprob, None
            likeliest = list(score.top.items())[: self.prompt_logprobs]
            yield from ((token, logprob, rank) for rank, (token, logprob) in enumerate(likeliest, 1))

        return [
            None
            if score.logprob is None
            else {
                str(token): {"logprob": logprob, "rank": rank, "decoded_token": self.token_name(token)}
                for token, logprob, rank in entries(score)
            }
            for score in prompt_scores(result)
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


def require_model(model: Model, name: str) -> None:
    if name != model.name:
        message = f"the model {name!r:.200} is not here: this server has {model.name!r}"
        raise Refusal(message, 404, "model", "model_not_found")
