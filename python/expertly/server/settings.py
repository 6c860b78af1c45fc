"""What the operator chooses, and the limits that are fixed."""

from dataclasses import dataclass

from expertly.errors import Error

MAX_JSON_DEPTH = 64
MAX_COMPLETIONS = 1024  # in one request: its prompts times n
# The engine's thread looks for stops, so every request would pay for too many.
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 1024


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

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise Error("the API key must be printable ASCII, not empty, and with no space at either end")
