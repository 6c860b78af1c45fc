"""The fields that every generating route has."""

from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, PlainValidator, field_validator

from expertly.llm import Prompt
from expertly.server.body import Body, must_be, shown
from expertly.server.settings import MAX_COMPLETIONS, MAX_STOP_LENGTH, MAX_STOP_TOKENS, MAX_STOPS
from expertly.server.wire import Json


class Prompts(NamedTuple):
    each: list[Prompt]
    batch: bool  # whether they came as a list of prompts


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _check_prompts(given: Any) -> Prompts:
    batch = isinstance(given, list) and bool(given) and isinstance(given[0], str | list)
    prompts = given if batch else [given]
    if len(prompts) > MAX_COMPLETIONS:
        raise ValueError(f"has {len(prompts)} prompts, and may have {MAX_COMPLETIONS}")
    for prompt in prompts:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})):
            raise ValueError(f"has {shown(prompt)}, where a text or a list of token ids belongs")
    return Prompts(prompts, batch)


OneOrMorePrompts = Annotated[Prompts, PlainValidator(_check_prompts)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[
    list[_Stop],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(_as_list),
    must_be(f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters"),
]


class SamplingFields(Body):
    """The arguments of SamplingParams that OpenAI, vLLM and SGLang spell alike."""

    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    stop: Stops = []
    stop_token_ids: Annotated[
        TokenIds, Field(max_length=MAX_STOP_TOKENS), must_be(f"up to {MAX_STOP_TOKENS} token ids")
    ] = []
    logit_bias: dict[int, float] | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _number_the_tokens(cls, biases: object) -> object:
        if not isinstance(biases, dict):
            return biases
        for token, bias in biases.items():
            if not (token.isdecimal() and len(token) < 10 and type(bias) in (int, float)):
                raise ValueError(f"has {shown(token)}: {shown(bias)}, and must map token ids to numbers")
        return {int(token): bias for token, bias in biases.items()}

    def sampling(self) -> Json:
        """For `Model.sampling`, which fills in what is None."""
        return {name: getattr(self, name) for name in SamplingFields.model_fields}
