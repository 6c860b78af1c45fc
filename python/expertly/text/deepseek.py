"""DeepSeek V3.2 and V4 have code in place of a chat template. These templates give the same prompts."""

from dataclasses import replace
from pathlib import Path

from expertly.text.config import TokenizerConfig
from expertly.text.files import read_json, read_text


def with_own_template(config: TokenizerConfig, folder: Path) -> TokenizerConfig:
    """The two share a vocabulary, so only the model's config tells them apart."""
    if config.chat_templates:
        return config
    family = read_json(folder / "config.json").get("model_type")
    if family not in ("deepseek_v32", "deepseek_v4"):
        return config
    parts = (read_text(Path(__file__).with_name(f"{name}.jinja")).rstrip() for name in ("dsml", family))
    return replace(config, chat_templates={"default": "".join(parts)})
