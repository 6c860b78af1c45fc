"""The sampling defaults that a checkpoint's makers chose."""

import json
from pathlib import Path
from typing import Any

from expertly.errors import Error
from expertly.sampling import SamplingParams

Defaults = dict[str, Any]

FILE = "generation_config.json"

# By transformers' names, each with the value that the server uses otherwise.
_NEUTRAL = {
    "temperature": 1,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "max_new_tokens": None,
}


def read_defaults(folder: Path) -> Defaults:
    """By SamplingParams' names. Empty if the folder has no such file."""
    path = folder / FILE
    if not path.exists():
        return {}
    config = json_object(str(path), path.read_bytes())
    chosen = {key: value for key, value in config.items() if key in _NEUTRAL and value != _NEUTRAL[key]}
    return _checked(str(path), chosen)


def parse_overrides(text: str) -> Defaults:
    origin = "--override-generation-config"
    overrides = json_object(origin, text)
    if unknown := overrides.keys() - _NEUTRAL.keys():
        raise Error(f"{origin} has {', '.join(sorted(unknown))}, and takes only {', '.join(_NEUTRAL)}")
    return _checked(origin, overrides)


def json_object(origin: str, text: str | bytes) -> Defaults:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Error(f"{origin} must be a JSON object, not {value!r:.80}")
    return value


def _checked(origin: str, values: Defaults) -> Defaults:
    defaults = {key.replace("_new_", "_"): value for key, value in values.items() if value is not None}
    if defaults.get("top_k") == -1:
        defaults["top_k"] = 0
    try:
        SamplingParams(**defaults)
    except Error as error:
        raise Error(f"{origin}: {error}") from None
    return defaults
