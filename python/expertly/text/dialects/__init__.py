"""How each family of models marks its reasoning and its tool calls."""

from expertly.text.dialects.base import Dialect, Expected
from expertly.text.dialects.deepseek import DeepSeekV3, DeepSeekV31
from expertly.text.dialects.granite import Granite
from expertly.text.dialects.harmony import Harmony
from expertly.text.dialects.hermes import Hermes
from expertly.text.dialects.kimi import Kimi
from expertly.text.dialects.qwen_coder import QwenCoder

__all__ = ["Dialect", "Expected", "choose_dialect"]


def choose_dialect(template: str) -> Dialect:
    """By what a chat template writes. A vocabulary says less: related models share one, markers and all."""
    for dialect in (Harmony, Kimi, DeepSeekV3, DeepSeekV31, QwenCoder, Hermes, Granite):
        if all(sign in template for sign in dialect.signs):
            return dialect()
    return Dialect()
