"""The vocabulary in a tokenizer.json."""

import re
from dataclasses import asdict, replace
from pathlib import Path

import tokenizers

from expertly.errors import Error
from expertly.text.config import Token, TokenizerConfig
from expertly.text.files import read_text, reading

# Byte-level vocabularies spell a visible byte as itself, and the others from U+0100 up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(0x100)).difference(_VISIBLE))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + i): b for i, b in enumerate(_INVISIBLE)}
# SentencePiece vocabularies have a token for each byte instead.
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class HuggingFaceVocabulary:
    """As in transformers, the file's post-processor alone adds BOS and EOS: add_bos_token has no say."""

    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        with reading(path):
            self._backend = tokenizers.Tokenizer.from_str(read_text(path))
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = config.split_special_tokens
            self._add_tokens(config)
        self._path = path
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = {i for i, token in added.items() if token.special}
        # Some vocabularies add runs of spaces, which are plain text.
        self.markers = {t.content: i for i, t in added.items() if t.special or not t.content.isspace()}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            # Unlike `encode`, this tracks no offsets and lets other threads run.
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except Exception as error:
            raise Error(f"{self._path} cannot encode the text: {error}") from error
        return list(encoding.ids)

    def find(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def spell(self, token_id: int, first: bool) -> bytes:
        token = self._backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        if token is None:
            return b""
        # Decoders treat the start of a text specially, so any other token is decoded behind a letter.
        text = self._join([token]) if first else self._join(["a", token])[1:]
        if "\ufffd" not in text or "\ufffd" in token:
            return text.encode()
        # The token holds part of a character, which the decoder cannot return.
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return bytes(_BYTE_OF[letter] for letter in token)

    def _join(self, tokens: list[str]) -> str:
        decoder = self._backend.decoder
        return " ".join(tokens) if decoder is None else str(decoder.decode(tokens))

    def _add_tokens(self, config: TokenizerConfig) -> None:
        """The config may list tokens that the file lacks, and its flags win over the file's."""
        stored = {token.content: token for token in self._backend.get_added_tokens_decoder().values()}
        named = {token.content for token in config.named.values()}
        changes: dict[str, Token] = {}
        for token in config.added.values():
            if any(getattr(stored.get(token.content), k, None) != v for k, v in asdict(token).items()):
                changes[token.content] = replace(token, special=token.special or token.content in named)
        for token in (*config.named.values(), *config.unnamed):
            if token.content not in stored:
                changes.setdefault(token.content, replace(token, special=True))
        if changes:
            options = [{k: v for k, v in asdict(t).items() if v is not None} for t in changes.values()]
            self._backend.add_tokens([tokenizers.AddedToken(**option) for option in options])
