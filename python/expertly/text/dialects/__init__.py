"""How each family of models marks its reasoning and its tool calls."""

from expertly.text.dialects.base import Dialect, Expected
from expertly.text.dialects.deepseek import DeepSeekV3, DeepSeekV31
from expertly.text.dialects.dsml import DeepSeekV4, DeepSeekV32
from expertly.text.dialects.gemma import Gemma4
from expertly.text.dialects.glm import Glm
from expertly.text.dialects.granite import Granite
from expertly.text.dialects.harmony import Harmony
from expertly.text.dialects.hermes import Hermes
from expertly.text.dialects.kimi import Kimi
from expertly.text.dialects.kimi_k3 import KimiK3
from expertly.text.dialects.llama import Llama3
from expertly.text.dialects.minimax import MiniMax
from expertly.text.dialects.mistral import Mistral
from expertly.text.dialects.qwen_coder import QwenCoder

__all__ = ["Dialect", "Expected", "choose_dialect"]

# Where one's signs include another's, the more particular comes first.
_DIALECTS: tuple[type[Dialect], ...] = (
    *(Harmony, Kimi, KimiK3, DeepSeekV32, DeepSeekV4, DeepSeekV3, DeepSeekV31, MiniMax, Gemma4),
    *(QwenCoder, Glm, Hermes, Granite, Llama3, Mistral),
)


def choose_dialect(template: str) -> Dialect:
    """By what a chat template writes. A vocabulary says less: related models share one, markers and all."""
    for dialect in _DIALECTS:
        if all(sign in template for sign in dialect.signs):
            return dialect()
    return Dialect()
