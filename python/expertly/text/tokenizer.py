"""A model's tokenizer, whichever file holds its vocabulary."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Protocol

from expertly.errors import Error
from expertly.text import deepseek
from expertly.text.config import TokenizerConfig, read_config
from expertly.text.controls import ControlTokens
from expertly.text.conversation import check_conversation, check_flag, check_variables, render_unfinished
from expertly.text.files import present, read_text
from expertly.text.length import EXACT_CHARACTERS, LongestTokens, check_length

_UNSUPPORTED = ("tokenizer.model", "spiece.model", "tekken.json", "vocab.json", "vocab.txt", "merges.txt")
_MAX_SPELLINGS = 1 << 22  # a file may give an added token any id
_BARRED = re.compile("<[|\uff5c].*[|\uff5c]>|\uff5c.+\uff5c")


class Vocabulary(Protocol):
    special_ids: set[int]
    markers: dict[str, int]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def encode_broken(self, text: str) -> list[int]:
        """As `encode`, where a marker with a BREAK in it is plain text."""

    def spellings(self) -> list[bytes] | None:
        """Every token's bytes, if a composed text is always just its tokens end to end."""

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
        self.named_tokens: Mapping[str, str] = {role: token.content for role, token in config.named.items()}
        self._spellings: list[str | bytes | None] = []  # by id: those from `_spelling` that are not empty
        self._bytes_by_id: list[Any] = []  # None until it is needed
        eos = config.named.get("eos_token")
        self.eos_token_id: int | None = vocabulary.find(eos.content) if eos else None

    def encode(self, text: str, add_special_tokens: bool = True, *, limit: int | None = None) -> list[int]:
        """A long text that surely has over `limit` tokens raises ContextOverflow, and is never encoded."""
        self.check(text, limit)
        return self._vocabulary.encode(text, add_special_tokens)

    def check(self, text: object, limit: int | None) -> None:
        """Raises what `encode` would before it encodes."""
        if not isinstance(text, str):
            raise Error(f"text must be a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            code = ord(text[error.start])
            raise Error(f"the text has a lone surrogate, U+{code:04X}, at character {error.start}") from None
        if limit is not None and len(text) > EXACT_CHARACTERS:
            check_length(text, limit, self._longest_tokens, lambda part: len(self.encode(part, False)))

    def prepare(self) -> None:
        """Build now what the first long text with a `limit` would wait for."""
        _ = self._longest_tokens

    def with_chat_template(self, template: str | os.PathLike[str]) -> Tokenizer:
        """A copy that uses this template, given as its source or as a file."""
        from expertly.text.template import check

        if not isinstance(template, str | os.PathLike):
            raise Error(f"chat_template is {template!r:.80}, and must be a template or the path of one")
        is_source = isinstance(template, str) and re.search(r"\{[{%#]", template)
        source = str(template) if is_source else read_text(Path(template).expanduser())
        check(source)
        return Tokenizer(self._vocabulary, replace(self._config, chat_templates={"default": source}))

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

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        limit: int | None = None,
        parse_special: bool = False,
        **options: Any,
    ) -> list[int]:
        """The ids of `render_chat`. The template writes its own BOS.

        What users, tools and documents say stays text even if it spells a control token. With
        `parse_special` it becomes that token, as in transformers.
        """
        check_flag("parse_special", parse_special)
        self.check(text := self.render_chat(messages, **options), limit)
        if not parse_special:
            safe = list(map(self._controls.broken_message, messages))
            documents = self._controls.broken(options.get("documents"))
            if safe != list(messages) or documents != options.get("documents"):
                text = self.render_chat(safe, **options | {"documents": documents})
                self.check(text, None)
                return self._vocabulary.encode_broken(text)
        return self._vocabulary.encode(text, False)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        **template_variables: Any,
    ) -> str:
        """A conversation, laid out by the model's own chat template.

        It opens the assistant's next message, or with `continue_final_message` leaves the last one open.
        """
        from expertly.text.template import render

        check_conversation(messages, tools)
        check_variables(template_variables)
        check_flag("continue_final_message", continue_final_message)
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        variables = {
            **self.named_tokens,
            "messages": messages,
            "tools": tools,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
            **template_variables,
        }
        source = self._template(tools is not None)
        return render_unfinished(source, variables) if continue_final_message else render(source, variables)

    @cached_property
    def _controls(self) -> ControlTokens:
        """Some are not marked as special, such as DeepSeek's turns and Qwen's <tool_response>."""
        template, special = "".join(self.chat_templates.values()), self._vocabulary.special_ids
        return ControlTokens(
            marker
            for marker, i in self.markers.items()
            if i in special or _BARRED.fullmatch(marker) or (marker[0] in "<[" and marker in template)
            if marker != "/nothink"  # GLM's users are meant to type it.
        )

    @cached_property
    def _longest_tokens(self) -> LongestTokens | None:
        if not (spellings := self._vocabulary.spellings()):
            return None
        return LongestTokens(spellings, composes=self.encode("e\u0301") == self.encode("\u00e9"))

    def _joined_bytes(self, ids: Sequence[int]) -> bytes:
        """What tokens add to a text that has begun. In a large vocabulary, a list beats any cache."""
        table = self._bytes_by_id
        try:
            return b"".join([table[token_id] for token_id in ids])
        except (IndexError, TypeError):
            table += [None] * (max(ids) + 1 - len(table))
            for token_id in ids:
                table[token_id] = table[token_id] or self.token_bytes(token_id)
            return self._joined_bytes(ids)

    def _spelling(self, token_id: int) -> str | bytes:
        """What a token adds to a text that has begun. Bytes are either none, or not whole characters."""
        table = self._spellings
        if 0 <= token_id < len(table) and (known := table[token_id]):
            return known
        spelling: str | bytes
        spelling = data = self.token_bytes(token_id)
        with suppress(UnicodeDecodeError):
            spelling = data.decode() or data
        if spelling and token_id < _MAX_SPELLINGS:
            table += [None] * (token_id + 1 - len(table))
            table[token_id] = spelling
        return spelling

    def _template(self, has_tools: bool) -> str:
        templates = self.chat_templates
        if not templates:
            raise Error("the model has no chat template; add a chat_template.jinja, or pass a plain prompt")
        name = "tool_use" if has_tools and "tool_use" in templates else "default"
        if name not in templates:
            raise Error(f"the model has no default chat template, only {list(templates)}")
        return templates[name]


def load_tokenizer(folder: Path, chat_template: str | os.PathLike[str] | None = None) -> Tokenizer | None:
    """The tokenizer in a model's folder, or None if it has none. No code from the folder is run."""
    tokenizer = _load(folder)
    if chat_template is None:
        return tokenizer
    if tokenizer is None:
        raise Error(f"a chat template was given, but {folder} has no tokenizer")
    return tokenizer.with_chat_template(chat_template)


def _load(folder: Path) -> Tokenizer | None:
    # Each library is imported only by the models that need it.
    if present(path := folder / "tokenizer.json"):
        from expertly.text.huggingface import HuggingFaceVocabulary

        config = deepseek.with_own_template(read_config(folder), folder)
        return Tokenizer(HuggingFaceVocabulary(path, config), config)
    if present(path := folder / "tiktoken.model"):
        from expertly.text.kimi import KimiVocabulary, with_own_template

        config = with_own_template(read_config(folder))
        return Tokenizer(KimiVocabulary(path, config), config)
    for name in (*_UNSUPPORTED, "tokenizer_config.json"):
        if present(path := folder / name):
            raise Error(f"cannot make a tokenizer from {path}: a tokenizer.json or tiktoken.model is needed")
    return None
