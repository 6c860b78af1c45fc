"""The vocabulary in a tokenizer.json."""

import json
import re
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import tokenizers

from expertly.errors import Error
from expertly.text.config import Token, TokenizerConfig
from expertly.text.controls import BREAK
from expertly.text.files import read_text, reading

# Byte-level vocabularies spell a visible byte as itself, and the others from U+0100 up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(0x100)).difference(_VISIBLE))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + i): b for i, b in enumerate(_INVISIBLE)}
# SentencePiece vocabularies have a token for each byte instead.
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class HuggingFaceVocabulary:
    """The file's post-processor adds BOS and EOS. The config can only ask for a BOS that it leaves out."""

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
        bos = config.named.get("bos_token") if config.needs_bos else None
        self._bos = self.find(bos.content) if bos else None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids = self._encode(self._backend, text, add_special_tokens)
        if add_special_tokens and self._bos is not None and ids[:1] != [self._bos]:
            ids.insert(0, self._bos)
        return ids

    def encode_broken(self, text: str) -> list[int]:
        backend, own_ids = self._mending
        return [own_ids.get(i, i) for i in self._encode(backend, text, False)]

    def spellings(self) -> list[bytes] | None:
        backend, added = self._backend, self._backend.get_added_tokens_decoder().values()
        normalizer = json.loads(backend.normalizer.__getstate__()) if backend.normalizer is not None else {}
        if (
            not isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
            or any(step.get("type", "NFC") != "NFC" for step in normalizer.get("normalizers", [normalizer]))
            or any(token.lstrip or token.rstrip for token in added)
        ):
            return None
        to_bytes = str.maketrans(_BYTE_OF)
        tokens = [
            token.translate(to_bytes).encode("latin-1", "replace") for token in backend.get_vocab(False)
        ]
        return tokens + [token.content.encode() for token in added]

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

    def _encode(self, backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
        try:
            # Unlike `encode`, this tracks no offsets and lets other threads run.
            (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except Exception as error:
            raise Error(f"{self._path} cannot encode the text: {error}") from error
        return list(encoding.ids)

    @cached_property
    def _mending(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A twin whose normalizer takes out BREAK once the markers are found, and its added ids in ours."""
        ours, twin = self._backend, tokenizers.Tokenizer(self._backend.model)
        steps = [tokenizers.normalizers.Replace(BREAK, ""), ours.normalizer]
        twin.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
        twin.pre_tokenizer = ours.pre_tokenizer
        twin.encode_special_tokens = ours.encode_special_tokens
        added = ours.get_added_tokens_decoder()
        flags = [{key: getattr(token, key) for key in asdict(Token(""))} for token in added.values()]
        for each in flags:
            each["normalized"] &= each["content"] not in self.markers
        twin.add_tokens([tokenizers.AddedToken(**each) for each in flags])
        own_ids = {token.content: i for i, token in added.items()}
        return twin, {i: own_ids[token.content] for i, token in twin.get_added_tokens_decoder().items()}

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
