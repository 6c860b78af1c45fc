"""A caller's arguments, checked and converted for the C++ core."""

import operator
from enum import Enum
from typing import Any, TypeVar

import numpy as np

from expertly import _core
from expertly.errors import Error

Native = TypeVar("Native")
Choice = TypeVar("Choice", bound=Enum)


def filled(native: Native, **fields: Any) -> Native:
    """Sets a C++ struct's fields, and names the one whose value does not fit its type."""
    for name, value in fields.items():
        try:
            setattr(native, name, value.item() if isinstance(value, np.generic) else value)
        except TypeError:
            raise Error(f"{name} cannot be {value!r:.200}") from None
    return native


def whole(name: str, value: Any, bits: int = 32) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Error(f"{name} is {value!r}, and must be a whole number") from None
    if abs(number) >= 1 << (bits - 1):
        raise Error(f"{name} {number} is out of range")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise Error(f"{name} is {value!r}, and must be True or False")
    return bool(value)


def weight_format(name: str | None) -> _core.Format | None:
    return None if name is None else _core.parse_format(str(name))


def cache_format(name: str) -> _core.Format:
    if str(name) not in ("bf16", "fp8"):
        raise Error(f"kv_format must be bf16 or fp8, not {name!r}")
    return _core.parse_format(name)


def choice(name: str, value: str, choices: type[Choice]) -> Choice:
    try:
        return choices[str(value).replace("-", "_").replace("sqrtsoftplus", "sqrt_softplus")]
    except KeyError:
        raise Error(f"unknown {name} {value!r}: use one of {', '.join(choices.__members__)}") from None
