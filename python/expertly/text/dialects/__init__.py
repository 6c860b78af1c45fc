"""How each family of models marks its reasoning and its tool calls."""

from .base import Dialect, Expected
from .deepseek import DeepSeekV3, DeepSeekV31
from .granite import Granite
from .harmony import Harmony
from .hermes import Hermes
from .kimi import Kimi
from .qwen_coder import QwenCoder

__all__ = ["Dialect", "Expected", "choose_dialect"]


def choose_dialect(template: str) -> Dialect:
    """By what a chat template writes. A vocabulary says less: related models share one, markers and all."""
    for dialect in (Harmony, Kimi, DeepSeekV3, DeepSeekV31, QwenCoder, Hermes, Granite):
        if all(sign in template for sign in dialect.signs):
            return dialect()
    return Dialect()
