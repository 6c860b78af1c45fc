"""SGLang's /generate, which RL frameworks call."""

import base64
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from expertly.outputs import Completion, Piece
from expertly.sampling import SamplingParams
from expertly.server.exchange import Exchange, Score, by_completion, output_scores, prompt_scores
from expertly.server.fields import Fields, take_prompts, take_sampling
from expertly.server.model import Model
from expertly.server.wire import Json, event, parse_json

_HARMLESS = (
    *("log_metrics", "no_logs", "custom_labels", "external_trace_header", "received_time", "priority"),
    *("routing_key", "session_id", "conversation_id", "routed_dp_rank", "data_parallel_rank"),
)
_SWITCHES = (
    *("return_hidden_states", "return_sampling_mask", "return_entropy", "return_indexer_topk"),
    *("return_bytes", "return_flat_raw_top_logprobs", "return_flat_raw_top_logprobs_b64"),
    *("use_audio_in_video", "background", "require_reasoning"),
)
_NEUTRAL = {"image_data": [], **dict.fromkeys(_SWITCHES, False)}


@dataclass
class _Said:
    """A completion as far as the event loop has seen it. Every chunk repeats it all."""

    text: str = ""
    ids: list[int] = field(default_factory=list)
    scores: Json = field(default_factory=dict)


class Generate(Exchange):
    def __init__(self, model: Model, fields: Fields) -> None:
        self._model = model
        self._started = time.monotonic()
        self._said: dict[int, _Said] = {}
        (texts, several_texts), (ids, several_ids) = (take_prompts(fields, n) for n in ("text", "input_ids"))
        if bool(texts) == bool(ids):
            fields.refuse("text", "or input_ids is required, and not both")
        self.prompts = texts or ids
        self.streamed = fields.take("stream", bool, False)
        self._with_text = fields.take("return_text_in_logprobs", bool, False)
        self._with_prompt = fields.take("return_prompt_token_ids", bool, False)
        self._experts_start = fields.take("routed_experts_start_len", int, 0)
        if self._experts_start < 0:
            fields.refuse("routed_experts_start_len", f"is {self._experts_start}, and must be 0 or more")

        reports = self._take_reports(fields)
        given = self._for_each_prompt(fields, "sampling_params", fields.raw("sampling_params"))
        self.params = [
            _sampling({} if each is None else each, reports, model.llm.max_context) for each in given
        ]
        self._n = self.params[0].n
        if any(params.n != self._n for params in self.params):
            fields.refuse("sampling_params", "must give every prompt the same n")
        self._batch = several_texts or several_ids or self._n > 1
        self.names = self._take_names(fields)
        fields.finish(_HARMLESS, _NEUTRAL)

    def _take_reports(self, fields: Fields) -> Json:
        reports: Json = {"return_experts": fields.take("return_routed_experts", bool, False)}
        top = fields.take("top_logprobs_num", int, 0)
        self._start = fields.take("logprob_start_len", int, -1)
        if self._start < -1:
            fields.refuse("logprob_start_len", f"is {self._start}, and must be -1 or more")
        if fields.take("return_logprob", bool):
            reports["logprobs"] = top
            if self._start >= 0:  # As in SGLang, the token at the start has no score of its own.
                reports |= {"prompt_logprobs": top, "prompt_logprobs_start": self._start + 1}
        return reports

    def _take_names(self, fields: Fields) -> list[tuple[str, ...]]:
        given = fields.raw("rid")
        rids = self._for_each_prompt(fields, "rid", secrets.token_hex(16) if given is None else given)
        if not all(isinstance(rid, str) and 0 < len(rid) <= 256 for rid in rids):
            fields.refuse("rid", f"is {given!r:.80}, and must be 1 to 256 characters, or a list of such")
        numbered = len(rids) > 1 and not isinstance(given, list)
        return [(f"{rid}_{i}", rid) if numbered else (rid,) for i, rid in enumerate(rids)]

    def _for_each_prompt(self, fields: Fields, name: str, given: object) -> list[Any]:
        each = given if isinstance(given, list) else [given] * len(self.prompts)
        if len(each) != len(self.prompts):
            fields.refuse(name, f"has {len(each)} entries for {len(self.prompts)} prompts")
        return each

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
                prompt = prompt_scores(result)[self._start :] if result.prompt_logprobs else []
                self._add_scores(said, "input", prompt, params)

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
            if completion.experts is not None:
                experts = self._model.with_dense_layers(completion.experts[self._experts_start :])
                meta["routed_experts"] = base64.b64encode(experts.tobytes()).decode()
        reply: Json = {"text": said.text, "output_ids": said.ids, "meta_info": meta}
        if self._with_prompt:
            reply["prompt_token_ids"] = result.prompt_token_ids
        if self._batch and self.streamed:
            reply["index"] = index
        return reply

    def _add_scores(self, said: _Said, side: str, scores: list[Score], params: SamplingParams) -> None:
        def entry(token: int, logprob: float | None) -> list[object]:
            return [logprob, token, self._model.token_text(token) if self._with_text else None]

        said.scores.setdefault(f"{side}_token_logprobs", []).extend(entry(s.token, s.logprob) for s in scores)
        if params.logprobs:
            tops = ([entry(*each) for each in score.top.items()] or None for score in scores)
            said.scores.setdefault(f"{side}_top_logprobs", []).extend(tops)


def _sampling(given: Any, reports: Json, max_context: int) -> SamplingParams:
    fields = Fields(given, "sampling_params")
    schema = fields.take("json_schema", str)
    params = SamplingParams(
        # Here alone, a null is not the default: it means no limit.
        max_tokens=fields.take("max_new_tokens", int, max_context if "max_new_tokens" in given else 128),
        min_tokens=fields.take("min_new_tokens", int, 0),
        seed=fields.take("sampling_seed", int),
        include_stop=fields.take("no_stop_trim", bool, False),
        json_schema=None if schema is None else parse_json(schema, "json_schema"),
        **take_sampling(fields),
        **reports,
    )
    fields.finish(["spaces_between_special_tokens", "stream_interval"], {"custom_params": {}})
    return params


def _finish_reason(completion: Completion) -> Json:
    details: dict[str | None, Json] = {
        "stop": {"matched": completion.stop_reason},
        "length": {"length": len(completion.token_ids)},
        "abort": {"message": "Aborted", "status_code": None, "err_type": None},
    }
    return {"type": completion.finish_reason, **details[completion.finish_reason]}
