"""SGLang's /generate, which RL frameworks call."""

import base64
import secrets
import time
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Discriminator, Field, Tag

from expertly.outputs import Completion, Piece
from expertly.sampling import SamplingParams
from expertly.server.body import Body, must_be, refuse
from expertly.server.exchange import Exchange, Score, by_completion, output_scores, prompt_scores
from expertly.server.fields import OneOrMorePrompts, SamplingFields
from expertly.server.model import Model
from expertly.server.wire import Json, event, parse_json

_SWITCHES = (
    *("return_hidden_states", "return_sampling_mask", "return_entropy", "return_indexer_topk"),
    *("return_bytes", "return_flat_raw_top_logprobs", "return_flat_raw_top_logprobs_b64"),
    *("return_flat_raw_sampling_mask", "return_flat_raw_sampling_mask_b64"),
    *("use_audio_in_video", "background", "require_reasoning"),
)
_Rid = Annotated[str, Field(min_length=1, max_length=256)]


class _Custom(Body):
    return_top_p_token_ids: bool = False  # slime's


class _Sampling(SamplingFields):
    HINTS = ("spaces_between_special_tokens", "stream_interval")

    max_new_tokens: int | None = 128  # here alone, a null is not the default: it means no limit
    min_new_tokens: int = 0
    sampling_seed: int | None = None
    no_stop_trim: bool = False
    json_schema: str | None = None
    custom_params: _Custom = Field(default_factory=_Custom)


def _one_or_each(given: object) -> str:
    return "each" if isinstance(given, list) else "one"


class _Request(Body):
    HINTS = (
        *("log_metrics", "no_logs", "custom_labels", "external_trace_header", "received_time", "priority"),
        *("routing_key", "session_id", "conversation_id", "routed_dp_rank", "data_parallel_rank"),
    )
    NEUTRAL: ClassVar[Json] = {"image_data": [], **dict.fromkeys(_SWITCHES, False)}

    text: OneOrMorePrompts | None = None
    input_ids: OneOrMorePrompts | None = None
    sampling_params: Annotated[
        Annotated[_Sampling, Tag("one")]
        | Annotated[list[_Sampling | None], Field(fail_fast=True), Tag("each")],
        Discriminator(_one_or_each),
    ] = Field(default_factory=_Sampling)
    rid: Annotated[
        _Rid | Annotated[list[_Rid], Field(fail_fast=True)], must_be("1 to 256 characters, or a list of such")
    ] = Field(default_factory=lambda: secrets.token_hex(16))
    stream: bool = False
    cache_salt: str | None = None
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Field(ge=-1)] = -1
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: Annotated[int, Field(ge=0)] = 0


@dataclass
class _Said:
    """A completion as far as the event loop has seen it. Every chunk repeats it all."""

    text: str = ""
    ids: list[int] = field(default_factory=list)
    scores: Json = field(default_factory=dict)


class Generate(Exchange):
    def __init__(self, model: Model, given: object) -> None:
        self._model = model
        self._started = time.monotonic()
        self._said: dict[int, _Said] = {}
        self._body = body = _Request.parse(given)
        prompts = body.text or body.input_ids
        if prompts is None or (body.text and body.input_ids):
            refuse("text", "or input_ids is required, and not both")
        self.prompts, self.streamed = prompts.each, body.stream
        samplings = self._for_each_prompt("sampling_params", body.sampling_params)
        self.params = [self._params(sampling or _Sampling()) for sampling in samplings]
        self._n = self.params[0].n
        if any(params.n != self._n for params in self.params):
            refuse("sampling_params", "must give every prompt the same n")
        model.require_completions(self._n * len(self.prompts))
        self._batch = prompts.batch or self._n > 1
        rids = self._for_each_prompt("rid", body.rid)
        numbered = len(rids) > 1 and isinstance(body.rid, str)
        self.names = [(f"{rid}_{i}", rid) if numbered else (rid,) for i, rid in enumerate(rids)]

    def _for_each_prompt(self, name: str, given: object) -> list[Any]:
        each = given if isinstance(given, list) else [given] * len(self.prompts)
        if len(each) != len(self.prompts):
            refuse(name, f"has {len(each)} entries for {len(self.prompts)} prompts")
        return each

    def _params(self, given: _Sampling) -> SamplingParams:
        body = self._body
        reports: Json = {"return_experts": body.return_routed_experts}
        if body.return_logprob:
            reports["logprobs"] = body.top_logprobs_num
            if body.logprob_start_len >= 0:  # As in SGLang, the token at the start has no score of its own.
                reports["prompt_logprobs"] = body.top_logprobs_num
                reports["prompt_logprobs_start"] = body.logprob_start_len + 1
        if given.custom_params.return_top_p_token_ids:  # slime then normalises over those tokens alone
            reports |= {"return_candidates": True, "logprobs_mode": "processed"}
        return self._model.sampling(
            max_tokens=self._model.llm.max_context if given.max_new_tokens is None else given.max_new_tokens,
            min_tokens=given.min_new_tokens,
            seed=given.sampling_seed,
            include_stop=given.no_stop_trim,
            json_schema=None if given.json_schema is None else parse_json(given.json_schema, "json_schema"),
            cache_salt=body.cache_salt,
            **given.sampling(),
            **reports,
        )

    def whole(self, pieces: list[Piece]) -> object:
        replies = [self._reply(own) for own in by_completion(pieces)]
        return replies if self._batch else replies[0]

    def events(self, pieces: list[Piece]) -> str:
        return "".join(event(self._reply(own)) for own in by_completion(pieces))

    def _reply(self, pieces: list[Piece]) -> Json:
        last = pieces[-1]
        index = last.index * self._n + last.choice
        result, params = self.results[last.index], self.params[last.index]
        completion = result.outputs[last.choice]
        said, scores = self._said.setdefault(index, _Said()), output_scores(pieces)
        said.text += "".join(piece.text for piece in pieces)
        said.ids += [score.token for score in scores]
        if params.logprobs is not None:
            self._add_scores(said, "output", scores, params)
            if not said.scores.get("input_token_logprobs"):
                prompt = prompt_scores(result) if result.prompt_logprobs else []
                self._add_scores(said, "input", prompt[self._body.logprob_start_len :], params)

        spans = self._model.spans(completion.weight_versions[: len(said.ids)])
        meta = {
            "id": self.names[last.index][0],
            "finish_reason": _finish_reason(completion) if last.finish_reason else None,
            "prompt_tokens": len(result.prompt_token_ids),
            "completion_tokens": len(said.ids),
            "cached_tokens": completion.cached_tokens,
            "weight_version": spans[-1]["version"],
            "weight_versions": spans,
            **said.scores,
        }
        if last.finish_reason:
            meta["e2e_latency"] = time.monotonic() - self._started
            meta |= self._replay(completion)
        reply: Json = {"text": said.text, "output_ids": said.ids, "meta_info": meta}
        if self._body.return_prompt_token_ids:
            reply["prompt_token_ids"] = result.prompt_token_ids
        if self._batch and self.streamed:
            reply["index"] = index
        return reply

    def _replay(self, completion: Completion) -> Json:
        """What a trainer needs to repeat the engine's choices. Clients cannot decode an empty array."""
        arrays = {}
        if completion.experts is not None:
            experts = completion.experts[self._body.routed_experts_start_len :]
            if experts.size:
                arrays["routed_experts"] = self._model.with_dense_layers(experts)
        if kept := completion.candidates:
            arrays["top_p_token_ids"] = np.concatenate(kept)
            arrays["top_p_token_offsets"] = np.cumsum([0, *map(len, kept)], dtype=np.int32)
        return {name: base64.b64encode(array.tobytes()).decode() for name, array in arrays.items()}

    def _add_scores(self, said: _Said, side: str, scores: list[Score], params: SamplingParams) -> None:
        def entry(token: int, logprob: float | None) -> list[object]:
            return [
                logprob,
                token,
                self._model.token_text(token) if self._body.return_text_in_logprobs else None,
            ]

        said.scores.setdefault(f"{side}_token_logprobs", []).extend(entry(s.token, s.logprob) for s in scores)
        if params.logprobs:
            tops = ([entry(*each) for each in score.top.items()] or None for score in scores)
            said.scores.setdefault(f"{side}_top_logprobs", []).extend(tops)


def _finish_reason(completion: Completion) -> Json:
    details: dict[str | None, Json] = {
        "stop": {"matched": completion.stop_reason},
        "length": {"length": len(completion.token_ids)},
        "abort": {"message": "Aborted", "status_code": None, "err_type": None},
    }
    return {"type": completion.finish_reason, **details[completion.finish_reason]}
