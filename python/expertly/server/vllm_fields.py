"""The fields that vLLM adds to every generating route."""

import secrets
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from expertly.server.body import Body, Hints, Neutral, must_be, refuse
from expertly.server.fields import SamplingFields, TokenIds
from expertly.server.model import Model
from expertly.server.settings import MAX_BAD_WORDS, MAX_STOP_LENGTH
from expertly.server.wire import Json, parse_json
from expertly.text import Constraint

CacheSalt = Annotated[str, Field(min_length=1, max_length=1024)]
_Schema = Annotated[Json | str | None, must_be("a JSON schema, as an object or a string")]
_Choices = Annotated[list[str], Field(fail_fast=True)]
_BadWords = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_BAD_WORDS, fail_fast=True)
]


class StructuredOutputs(Body):
    NEUTRAL = {"disable_any_whitespace": False, "disable_additional_properties": False}
    HINTS = ("disable_fallback",)

    json_schema: _Schema = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None


class VllmSampling(SamplingFields):
    HINTS: ClassVar[Hints] = ("spaces_between_special_tokens", "guided_decoding_backend")
    NEUTRAL: ClassVar[Neutral] = {"use_beam_search": False, "length_penalty": 1}

    seed: int | None = None
    min_tokens: int | None = None
    include_stop_str_in_output: bool = False
    allowed_token_ids: TokenIds | None = None
    bad_words: _BadWords | None = None
    thinking_token_budget: int | None = None
    cache_salt: CacheSalt | None = None
    logprobs_mode: str | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: _Schema = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None

    def sampling(self) -> Json:
        """All but the constraint, which in a chat must leave the reasoning free."""
        alike = "min_tokens allowed_token_ids bad_words thinking_token_budget cache_salt logprobs_mode"
        return {
            **super().sampling(),
            **{name: getattr(self, name) for name in alike.split()},
            "seed": None if self.seed == -1 else self.seed,
            "include_stop": self.include_stop_str_in_output,
        }

    def constraint(self) -> Constraint | None:
        if (given := self._constraint()) is None:
            return None
        return Constraint(**{given[0].removesuffix("_schema"): given[1]})

    def constraint_arguments(self) -> Json:
        """For SamplingParams, which holds the reply to it from the first token."""
        return dict([given]) if (given := self._constraint()) else {}

    def _constraint(self) -> tuple[str, Any] | None:
        structured = self.structured_outputs
        forms = {
            "json_schema": (
                structured.json_schema,
                self.guided_json,
                {"type": "object"} if structured.json_object else None,
            ),
            "regex": (structured.regex, self.guided_regex),
            "choice": (structured.choice, self.guided_choice),
            "grammar": (structured.grammar, self.guided_grammar),
        }
        given = [(kind, value) for kind, values in forms.items() for value in values if value is not None]
        if len(given) > 1:
            refuse("structured_outputs", "and its guided_* forms may give one constraint in all")
        match given:
            case [("json_schema", str(text))]:
                return "json_schema", parse_json(text, "the JSON schema")
        return given[0] if given else None


class GenerationFields(VllmSampling):
    """What a request may say on any of OpenAI's and Anthropic's generating routes."""

    HINTS: ClassVar[Hints] = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "priority", "session_id"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_interval"),
    )

    model: str = ""
    stream: bool = False
    request_id: Annotated[str, Field(max_length=256, validate_default=True)] = ""
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"

    @field_validator("request_id")
    @classmethod
    def _or_a_new_one(cls, given: str) -> str:
        return given or secrets.token_hex(12)

    def token_limit(self, model: Model) -> int | None:
        """Past which a prompt need not be tokenised, since it will be refused."""
        return model.llm.max_context if self.truncate_prompt_tokens is None else None

    def truncated(self, model: Model, prompt: list[int], max_tokens: int) -> list[int]:
        if (kept := self.truncate_prompt_tokens) is None:
            return prompt
        if kept == -1:  # what leaves room for the reply, or for a token of one that has no limit
            kept = model.llm.max_context - (max_tokens if max_tokens < model.llm.max_context else 1)
        if kept == 0:
            refuse("truncate_prompt_tokens", "is 0, and must be 1 or more, or -1 for as many as fit")
        return prompt[-kept:] if self.truncation_side == "left" else prompt[:kept]
