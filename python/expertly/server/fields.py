"""A request's fields. Each must be taken, so none that matters is ever passed over."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, NamedTuple, NoReturn, TypeVar, overload

from pydantic import BeforeValidator, FailFast, Field, PlainValidator, field_validator

from expertly.llm import Prompt
from expertly.server import settings
from expertly.server.body import Body, must_be, shown
from expertly.server.settings import MAX_COMPLETIONS, MAX_STOP_LENGTH, MAX_STOP_TOKENS, MAX_STOPS
from expertly.server.wire import Json, Refusal

Value = TypeVar("Value")

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}
# SamplingParams has these under the same names.
_SAMPLING = {
    "n": int,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "repetition_penalty": float,
    "ignore_eos": bool,
    "skip_special_tokens": bool,
}


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _check_prompts(given: Any) -> "Prompts":
    batch = isinstance(given, list) and bool(given) and isinstance(given[0], str | list)
    prompts = given if batch else [given]
    if len(prompts) > MAX_COMPLETIONS:
        raise ValueError(f"has {len(prompts)} prompts, and may have {MAX_COMPLETIONS}")
    for prompt in prompts:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})):
            raise ValueError(f"has {shown(prompt)}, where a text or a list of token ids belongs")
    return Prompts(prompts, batch)


class Prompts(NamedTuple):
    each: list[Prompt]
    batch: bool  # whether they came as a list of prompts


OneOrMorePrompts = Annotated[Prompts, PlainValidator(_check_prompts)]
TokenIds = Annotated[list[int], FailFast()]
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


class Fields:
    """A JSON object, in which a null is the same as nothing."""

    def __init__(self, value: object, name: str = "") -> None:
        if not isinstance(value, dict):
            raise Refusal(f"{name or 'the body'} must be an object, not {value!r:.80}", param=name or None)
        self._left: Json = {key: item for key, item in value.items() if item is not None}
        self._prefix = name and f"{name}."

    @overload
    def take(self, name: str, kind: type[Value]) -> Value | None: ...
    @overload
    def take(self, name: str, kind: type[Value], default: Value) -> Value: ...
    def take(self, name: str, kind: type, default: Any = None) -> Any:
        if (value := self.raw(name)) is None:
            return default
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        if type(value) is not kind and (type(value), kind) != (int, float):
            self.refuse(name, f"is {value!r:.80}, and must be {_KINDS[kind]}")
        return value

    def raw(self, name: str) -> Any:
        return self._left.pop(name, None)

    def nested(self, name: str) -> "Fields":
        return Fields(self.take(name, dict, {}), self._prefix + name)

    def refuse(self, name: str, complaint: str) -> NoReturn:
        name = f"{self._prefix}{name:.80}"
        raise Refusal(f"{name} {complaint}", param=name)

    def finish(self, harmless: Collection[str] = (), neutral: Mapping[str, object] = {}) -> None:
        """Refuses what is left, but for fields that cannot change the answer, and values that do not."""
        for name, value in self._left.items():
            if name not in harmless and value != neutral.get(name):
                self.refuse(name, f"is {value!r:.80}, which this server does not support")


def take_prompts(fields: Fields, name: str) -> tuple[list[Prompt], bool]:
    """Texts or lists of token ids, and whether they came as a batch."""
    given = fields.raw(name)
    batch = isinstance(given, list) and bool(given) and isinstance(given[0], str | list)
    prompts = given if batch else [] if given is None else [given]
    for prompt in prompts:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})):
            fields.refuse(name, f"has {prompt!r:.80}, where a text or a list of token ids belongs")
    if len(prompts) > settings.MAX_COMPLETIONS:
        fields.refuse(name, f"has {len(prompts)} prompts, and may have {settings.MAX_COMPLETIONS}")
    return prompts, batch


def take_sampling(fields: Fields) -> Json:
    """The arguments of SamplingParams that OpenAI, vLLM and SGLang spell alike."""
    given: Json = {name: fields.take(name, kind) for name, kind in _SAMPLING.items()}
    return {name: value for name, value in given.items() if value is not None} | {
        "temperature": fields.take("temperature", float, 1.0),
        "stop": _stop(fields),
        "stop_token_ids": _stop_token_ids(fields),
        "logit_bias": _logit_bias(fields),
    }


def _stop(fields: Fields) -> list[str]:
    given = fields.raw("stop")
    stop = given if isinstance(given, list) else [] if given is None else [given]
    count, length = settings.MAX_STOPS, settings.MAX_STOP_LENGTH
    if len(stop) > count or not all(isinstance(text, str) and 0 < len(text) <= length for text in stop):
        fields.refuse(
            "stop", f"is {given!r:.80}, and must be up to {count} strings of 1 to {length} characters"
        )
    return stop


def _stop_token_ids(fields: Fields) -> list[int]:
    ids, count = fields.take("stop_token_ids", list, []), settings.MAX_STOP_TOKENS
    if len(ids) > count or not set(map(type, ids)) <= {int}:
        fields.refuse("stop_token_ids", f"is {ids!r:.80}, and must be up to {count} token ids")
    return ids


def _logit_bias(fields: Fields) -> dict[int, float]:
    biases = fields.take("logit_bias", dict, {})
    for token, bias in biases.items():
        if not (token.isdecimal() and len(token) < 10 and type(bias) in (int, float)):
            fields.refuse("logit_bias", f"has {token!r:.40}: {bias!r:.40}, and must map token ids to numbers")
    return {int(token): bias for token, bias in biases.items()}
