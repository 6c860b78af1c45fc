"""The base of every request body, and refusals that name the field at fault."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NoReturn, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, WrapValidator, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from expertly.server.wire import Refusal

Typed = TypeVar("Typed", bound="Body")
Hints = Collection[str]
Neutral = Mapping[str, object]

# What a value must be, by the type of pydantic's error.
_WANTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "a string",
    "string_unicode": "text with no lone surrogate",
    "list_type": "a list",
    "dict_type": "an object",
    "model_type": "an object",
    "model_attributes_type": "an object",
    "literal_error": "{expected}",
    "greater_than": "over {gt}",
    "greater_than_equal": "{ge} or more",
    "less_than_equal": "at most {le}",
    "string_too_short": "at least {min_length} characters long",
    "string_too_long": "at most {max_length} characters long",
    "too_short": "at least {min_length} long",
    "too_long": "at most {max_length} long",
    "union_tag_not_found": "an object with a {discriminator}",
    "must_be": "{wanted}",
}


class Body(BaseModel):
    """A JSON object, strictly typed. A field that is not declared is refused, so none is passed over.

    A null is the same as no field, unless the field's type has None. A subclass adds to its bases' tables.
    """

    model_config = ConfigDict(strict=True, extra="forbid", protected_namespaces=(), defer_build=True)

    HINTS: ClassVar[Hints] = ()  # fields that cannot change the answer
    NEUTRAL: ClassVar[Neutral] = {}  # unsupported fields, and the value that asks for nothing
    NULLABLE: ClassVar[Mapping[str, bool]] = {}  # for each field, by its name in JSON

    @classmethod
    def parse(cls: type[Typed], value: object) -> Typed:
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise _refusal(error.errors(include_url=False)[0], value) from None

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        tables = [vars(base) for base in reversed(cls.__mro__)]
        cls.HINTS = {name for table in tables for name in table.get("HINTS", ())}
        cls.NEUTRAL = {name: value for table in tables for name, value in table.get("NEUTRAL", {}).items()}
        fields = cls.model_fields.items()
        cls.NULLABLE = {each.alias or name: type(None) in get_args(each.annotation) for name, each in fields}

    @model_validator(mode="before")
    @classmethod
    def _keep_what_matters(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        for name, value in given.items():
            if name in cls.NULLABLE:
                if value is not None or cls.NULLABLE[name]:
                    # JSON has one kind of number, so 2.0 is whole.
                    kept[name] = int(value) if type(value) is float and value.is_integer() else value
            elif not cls._changes_nothing(name, value):
                unknown = {"name": name[:80], "value": shown(value)}
                raise PydanticCustomError("unsupported", "unsupported", _escaped(unknown))
        return kept

    @classmethod
    def _changes_nothing(cls, name: str, value: object) -> bool:
        return value is None or name in cls.HINTS or value == cls.NEUTRAL.get(name)


class Echoed(Body):
    """Part of a conversation. Clients send these back with ids, statuses and notes of their own."""

    @classmethod
    def _changes_nothing(cls, name: str, value: object) -> bool:
        return True


def text_as(key: str, **more: str) -> BeforeValidator:
    """For `Annotated`: a string stands for a list of one object, which has the string under `key`."""
    return BeforeValidator(lambda value: [{key: value, **more}] if isinstance(value, str) else value)


def must_be(wanted: str) -> WrapValidator:
    """For `Annotated`: says in words what a union or a nested type takes."""

    def validate(value: object, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("must_be", "{wanted}", {"wanted": wanted}) from None

    return WrapValidator(validate)


def refuse(name: str, complaint: str) -> NoReturn:
    raise Refusal(f"{name} {complaint}", param=name)


def shown(value: object) -> str:
    """The start of a value, at a cost that does not grow with it."""
    return f"{value[:80]!r:.80}" if isinstance(value, str) else f"{reprlib.repr(value):.80}"


def _escaped(texts: dict[str, str]) -> dict[str, str]:
    return {name: text.encode(errors="backslashreplace").decode() for name, text in texts.items()}


def _refusal(error: ErrorDetails, body: object) -> Refusal:
    kind, details, steps = error["type"], error.get("ctx", {}), _steps(error["loc"], body)
    if kind == "unsupported":
        steps.append(details["name"])
        complaint = f"is {details['value']}, which this server does not support"
    elif kind == "missing":
        steps = [*_steps(error["loc"][:-1], body), error["loc"][-1]]
        complaint = "is required"
    elif kind == "value_error":  # a validator's own words
        complaint = str(details["error"])
    elif kind == "union_tag_invalid":
        complaint = f"has type {details['tag']!r:.80}, and this server takes {details['expected_tags']}"
    elif kind in _WANTED:
        complaint = f"is {shown(error['input'])}, and must be {_WANTED[kind].format(**details)}"
    else:
        complaint = f"is {shown(error['input'])}: {error['msg']}"
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in steps).lstrip(".")
    return Refusal(f"{name or 'the body'} {complaint}", param=name or None)


def _steps(location: tuple[int | str, ...], value: Any) -> list[int | str]:
    """The way to a value in the body. Pydantic's own also names the branch that it took in each union."""
    steps: list[int | str] = []
    branch = value  # The body itself is in no union.
    for step in location:
        if isinstance(value, dict) and step == value.get("type") and branch is not value:
            branch = value
        elif isinstance(step, int) if isinstance(value, list) else isinstance(value, dict) and step in value:
            steps.append(step)
            value = value[step]
    return steps
