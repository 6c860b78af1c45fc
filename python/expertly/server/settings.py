"""What the operator chooses, and the limits that are fixed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from expertly.errors import Error
from expertly.sampling import SamplingParams
from expertly.text.conversation import check_variables

MAX_JSON_DEPTH = 64
MAX_COMPLETIONS = 1024  # in one request: its prompts times n
# The engine's thread looks for stops, so every request would pay for too many.
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 1024
MAX_BAD_WORDS = 1024


@dataclass(frozen=True)
class Settings:
    model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    enable_refit: bool = False
    max_body_bytes: int = 8 << 20
    max_n: int = 128
    max_queue: int = 4096  # completions, running or waiting
    drain_timeout: float = 30.0
    refit_timeout: float = 60.0  # between one refit's buckets
    aliases: Sequence[str] = ()  # further names that clients may call the model
    allowed_origins: Sequence[str] = ()  # of the web pages that may call the server; "*" is any
    logprobs_mode: str | None = None  # None is "raw", with a warning where a trainer would be misled
    max_logprobs: int = 20  # of the likeliest tokens, at each place; -1 is as many as the engine can give
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)  # by SamplingParams' names
    reported: Mapping[str, object] = field(default_factory=dict)  # options that only /server_info repeats
    prefix_caching: bool = True
    template_defaults: Mapping[str, Any] = field(default_factory=dict)  # under each chat's own variables

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise Error("the API key must be printable ASCII, not empty, and with no space at either end")
        # Now, and not in every request.
        check_variables(self.template_defaults)
        defaults: dict[str, Any] = {"logprobs_mode": self.logprobs_mode or "raw", **self.sampling_defaults}
        SamplingParams(max_logprobs=self.max_logprobs, **defaults)
