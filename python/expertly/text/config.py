"""What tokenizer_config.json and its companions say, read as transformers reads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from expertly.text.files import present, read_json, read_text, reading

# In the order in which they get ids, should the vocabulary lack them.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# The classes for which `add_bos_token` has an effect in SGLang, and had one before transformers 5.
_BOS_CLASSES = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")


@dataclass(frozen=True)
class Token:
    """A string that is matched whole, before the rest of the text is split."""

    content: str
    special: bool = True
    normalized: bool | None = None  # by default, unless special
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


@dataclass(frozen=True)
class TokenizerConfig:
    tokenizer_class: str | None
    added: dict[int, Token]
    named: dict[str, Token]  # by role, such as "eos_token"
    unnamed: list[Token]  # special, but with no role
    split_special_tokens: bool
    chat_templates: dict[str, str]
    needs_bos: bool = False  # even if tokenizer.json adds none


def read_config(folder: Path) -> TokenizerConfig:
    path = folder / "tokenizer_config.json"
    config = read_json(path)
    with reading(path):
        named, unnamed = _special_tokens(config)
        added = {int(i): _token(entry) for i, entry in config.get("added_tokens_decoder", {}).items()}
        templates = _template_files(folder) or _templates(config)

    if "added_tokens_decoder" not in config:  # Older checkpoints keep these in a file of their own.
        with reading(path := folder / "special_tokens_map.json"):
            more_named, more_unnamed = _special_tokens(read_json(path))
            named, unnamed = named | more_named, unnamed + more_unnamed

    if not templates:  # Multimodal checkpoints may have only their processor's.
        with reading(path := folder / "chat_template.json"):
            templates = _templates(read_json(path))

    return TokenizerConfig(
        tokenizer_class=config.get("tokenizer_class"),
        added=dict(sorted(added.items())),
        named={role: named[role] for role in (*_ROLES, *named) if role in named},
        unnamed=unnamed,
        split_special_tokens=bool(config.get("split_special_tokens")),
        chat_templates=templates,
        needs_bos=str(config.get("tokenizer_class")).removesuffix("Fast") in _BOS_CLASSES
        and config.get("add_bos_token") is not False,
    )


def _token(entry: Any) -> Token:
    if isinstance(entry, str):
        return Token(entry)
    if not isinstance(entry, dict) or not isinstance(entry.get("content"), str):
        raise ValueError(f"{entry!r} is not a token")
    return Token(
        entry["content"],
        special=bool(entry.get("special")),
        normalized=entry.get("normalized"),
        lstrip=bool(entry.get("lstrip")),
        rstrip=bool(entry.get("rstrip")),
        single_word=bool(entry.get("single_word")),
    )


def _special_tokens(config: dict[str, Any]) -> tuple[dict[str, Token], list[Token]]:
    # The test of type passes over flags such as add_bos_token.
    named = {k: v for k, v in config.items() if k.endswith("_token") and isinstance(v, str | dict)}
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        named, extra = named | extra, []
    return {role: _token(entry) for role, entry in named.items()}, [_token(entry) for entry in extra]


def _template_files(folder: Path) -> dict[str, str]:
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    return {name: read_text(path) for name, path in paths.items() if present(path)}


def _templates(config: dict[str, Any]) -> dict[str, str]:
    value = config.get("chat_template") or {}
    if isinstance(value, str):
        return {"default": value}
    if isinstance(value, list):
        value = {entry["name"]: entry["template"] for entry in value}
    if not isinstance(value, dict) or not all(isinstance(source, str) for source in value.values()):
        raise ValueError("chat_template must be a string or a list of named templates")
    return value
