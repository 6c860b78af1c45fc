"""The vocabulary in Kimi's tiktoken.model.

The file holds only the merge ranks. The rest is fixed by code that ships with the checkpoint,
which is never run here, so its constants are stated below.
"""

import base64
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import tiktoken

from expertly.errors import Error
from expertly.text.config import TokenizerConfig
from expertly.text.controls import BREAK
from expertly.text.files import read_text, reading

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = (
    r"\p{Han}+"
    f"|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}"
    f"|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_K3_TAG = re.compile(r'<\|open\|>\w+(?: \w+="[^"]*")+<\|sep\|>')
_K3_VALUE = re.compile('="([^"]*)"')
_RESERVED_IDS = 256
_MAX_TEXT = 400_000
_MAX_RUN = 25_000


def with_own_template(config: TokenizerConfig) -> TokenizerConfig:
    """K3 has code in place of a chat template. kimi_k3.jinja lays a conversation out in the same way."""
    if config.chat_templates or not any(t.content == "<|end_of_msg|>" for t in config.added.values()):
        return config
    return replace(config, chat_templates={"default": read_text(Path(__file__).with_name("kimi_k3.jinja"))})


class KimiVocabulary:
    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        if config.tokenizer_class != "TikTokenTokenizer":  # Another model's ranks need another pattern.
            raise Error(
                f"{path} needs a tokenizer_config.json whose tokenizer_class is Kimi's 'TikTokenTokenizer', "
                f"not {config.tokenizer_class!r}"
            )
        with reading(path):
            ranks = _parse_ranks(read_text(path))
            self.markers = {
                config.added[i].content if i in config.added else f"<|reserved_token_{i}|>": i
                for i in range(len(ranks), len(ranks) + _RESERVED_IDS)
            }
            self._encoding = tiktoken.Encoding(
                path.name, pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=self.markers
            )
        special = [*config.named.values(), *config.unnamed, *(t for t in config.added.values() if t.special)]
        self.special_ids = {self.markers[t.content] for t in special if t.content in self.markers}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Kimi puts nothing around a text, so there are no special tokens to add."""
        chunks = (chunk for part in _cut_at_attributes(text) for chunk in _chunks(part))
        return [i for chunk in chunks for i in self._encoding.encode(chunk, allowed_special="all")]

    def encode_broken(self, text: str) -> list[int]:
        ids = []
        marker = re.compile(f"({'|'.join(map(re.escape, self.markers))})")
        for piece in (piece for part in _cut_at_attributes(text) for piece in marker.split(part)):
            if piece in self.markers:
                ids.append(self.markers[piece])
                continue
            for chunk in _chunks(piece.replace(BREAK, "")):
                ids += self._encoding.encode_ordinary(chunk)
        return ids

    def spellings(self) -> list[bytes]:
        return [*self._encoding.token_byte_values(), *(marker.encode() for marker in self.markers)]

    def find(self, token: str) -> int | None:
        return self.markers.get(token)

    def spell(self, token_id: int, first: bool) -> bytes:
        try:
            return self._encoding.decode_single_token_bytes(token_id)
        except (KeyError, OverflowError):
            return b""


def _parse_ranks(text: str) -> dict[bytes, int]:
    """tiktoken's own loader caches by path, and the library panics on what is checked here."""
    ranks = {}
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if line:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise ValueError(f"line {number} is not a base64 token and its rank: {line[:60]!r}") from None
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError(f"its {len(ranks)} tokens are not ranked 0 to {len(ranks) - 1}")
    for byte in range(256):
        if bytes([byte]) not in ranks:
            raise ValueError(f"it has no token for byte {byte:#04x}")
    return ranks


def _cut_at_attributes(text: str) -> Iterator[str]:
    """K3's code encodes the value of each attribute in a tag by itself."""
    start = 0
    for tag in _K3_TAG.finditer(text):
        for value in _K3_VALUE.finditer(text, *tag.span()):
            yield from (text[start : value.start(1)], value[1])
            start = value.end(1)
    yield text[start:]


def _chunks(text: str) -> Iterator[str]:
    """Cut long texts and long runs, which overflow tiktoken's stack. The ids depend on where."""
    for offset in range(0, len(text), _MAX_TEXT):
        block, start = text[offset : offset + _MAX_TEXT], 0
        for run in re.finditer(r"\s+|\S+", block) if len(block) > _MAX_RUN else ():
            for cut in range(run.start() + _MAX_RUN, run.end(), _MAX_RUN):
                yield block[start:cut]
                start = cut
        yield block[start:]
