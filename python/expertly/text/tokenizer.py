"""A model's tokenizer, whichever file holds its vocabulary."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

from expertly.errors import Error
from expertly.text.config import TokenizerConfig, read_config
from expertly.text.files import present

_UNSUPPORTED = ("tokenizer.model", "spiece.model", "tekken.json", "vocab.json", "vocab.txt", "merges.txt")


class Vocabulary(Protocol):
    special_ids: set[int]
    markers: dict[str, int]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def find(self, token: str) -> int | None:
        """The id of a special token."""

    def spell(self, token_id: int, first: bool) -> bytes:
        """The bytes of a token, or none if there is no such token."""


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, config: TokenizerConfig) -> None:
        self._vocabulary = vocabulary
        self._config = config
        self._spell = lru_cache(maxsize=1 << 18)(vocabulary.spell)
        # The tokens that are matched whole, special or not, such as <think>.
        self.markers: Mapping[str, int] = vocabulary.markers
        self.chat_templates: Mapping[str, str] = config.chat_templates
        self._whole_text = lru_cache(maxsize=1 << 18)(self._find_whole_text)
        eos = config.named.get("eos_token")
        self.eos_token_id: int | None = vocabulary.find(eos.content) if eos else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise Error(f"text must be a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            code = ord(text[error.start])
            raise Error(f"the text has a lone surrogate, U+{code:04X}, at character {error.start}") from None
        return self._vocabulary.encode(text, add_special_tokens)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """Invalid UTF-8 becomes U+FFFD. Ids outside the vocabulary, which padded models emit, vanish."""
        try:
            ids = [operator.index(token_id) for token_id in ids]
        except TypeError:
            raise Error(f"ids is {ids!r:.80}, and must be a list of token ids") from None
        data, first = bytearray(), True
        for token_id in ids:
            if self.token_bytes(token_id, skip_special_tokens=skip_special_tokens):
                data += self._spell(token_id, first)
                first = False
        return data.decode(errors="replace")

    def token_bytes(self, token_id: int, *, first: bool = False, skip_special_tokens: bool = True) -> bytes:
        """What a token adds to a text. SentencePiece drops the leading space of the `first` one."""
        token_id = int(token_id)
        if skip_special_tokens and token_id in self._vocabulary.special_ids:
            return b""
        return self._spell(token_id, first)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
        """The ids of `render_chat`. The template writes its own BOS."""
        return self.encode(self.render_chat(messages, **options), add_special_tokens=False)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **template_variables: Any,
    ) -> str:
        """A conversation, laid out by the model's own chat template."""
        from expertly.text.template import render

        _check_conversation(messages, tools)
        variables = {
            **{role: token.content for role, token in self._config.named.items()},
            "messages": messages,
            "tools": tools,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
            **template_variables,
        }
        return render(self._template(tools is not None), variables)

    def _find_whole_text(self, token_id: int) -> str | None:
        """What a token adds to a text, unless that is nothing or holds part of a character."""
        try:
            return self.token_bytes(token_id).decode() or None
        except UnicodeDecodeError:
            return None

    def _template(self, has_tools: bool) -> str:
        templates = self.chat_templates
        if not templates:
            raise Error("the model has no chat template; add a chat_template.jinja, or pass a plain prompt")
        name = "tool_use" if has_tools and "tool_use" in templates else "default"
        if name not in templates:
            raise Error(f"the model has no default chat template, only {list(templates)}")
        return templates[name]


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """The tokenizer in a model's folder, or None if it has none. No code from the folder is run."""
    # Each library is imported only by the models that need it.
    if present(path := folder / "tokenizer.json"):
        from expertly.text.huggingface import HuggingFaceVocabulary

        config = read_config(folder)
        return Tokenizer(HuggingFaceVocabulary(path, config), config)
    if present(path := folder / "tiktoken.model"):
        from expertly.text.kimi import KimiVocabulary

        config = read_config(folder)
        return Tokenizer(KimiVocabulary(path, config), config)
    for name in (*_UNSUPPORTED, "tokenizer_config.json"):
        if present(path := folder / name):
            raise Error(f"cannot make a tokenizer from {path}: a tokenizer.json or tiktoken.model is needed")
    return None


def _check_conversation(messages: object, tools: object) -> None:
    """Jinja reads a missing field as empty, so a malformed conversation would render without complaint."""
    if not isinstance(messages, list | tuple) or not messages:
        raise Error(f"messages must be a list of at least one message, not {messages!r:.80}")
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise Error(f"messages[{i}] must be a dict with a 'role', not {message!r:.80}")
    if tools is not None and not (
        isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)
    ):
        raise Error(f"tools must be a list of JSON schemas, not {tools!r:.80}")
