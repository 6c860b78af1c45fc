"""Small tokenizers of each kind that published models use, written on the spot."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

# In `write_byte_tokenizer`, ids 0 to 255 are the bytes themselves, and these follow.
BOS, EOS, TURN, END_OF_TURN = range(256, 260)
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
# The tokens that follow the 256 bytes in `write_kimi_tokenizer`, and then its first reserved ones.
KIMI_MERGES = [b"aa", b"AA", b"AAAA", b"  ", b"\n\n", b" a", b"aA", b"11", b"'s", b"a's", b"\xad" + b"a"]
KIMI_SPECIAL = ["[BOS]", "[EOS]", "<|im_end|>", "<|tool_call_begin|>"]


def write_byte_tokenizer(
    folder: Path,
    chat_template: str | None = CHAT_TEMPLATE,
    *,
    merges: Sequence[tuple[bytes, bytes]] = (),
    **config: Any,
) -> Path:
    """A byte-level tokenizer of 260 ids that adds no BOS. Each of `merges` takes one more id, from 260."""
    special = ["<|bos|>", "<|eos|>", "<|turn|>", "<|end|>"]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    pairs = [
        ("".join(letters[b] for b in left), "".join(letters[b] for b in right)) for left, right in merges
    ]
    tokens = letters + special + [left + right for left, right in pairs]

    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    defaults = {"bos_token": "<|bos|>", "eos_token": "<|eos|>", "chat_template": chat_template}
    return _save(folder, tokenizer, defaults | config)


def write_sentencepiece_tokenizer(folder: Path, *, metaspace: bool = False, **config: Any) -> Path:
    """As Mixtral's: a BOS, a space put before the text, and a token for each byte."""
    special = ["<unk>", "<s>", "</s>"]
    pairs = [("▁", "a"), ("▁", "b"), ("▁a", "b"), ("▁", "▁")]
    tokens = [*special, *(f"<0x{b:02X}>" for b in range(256)), *"▁ab\ufffd", *map("".join, pairs)]

    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, pairs, byte_fallback=True))
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Metaspace(prepend_scheme="first"), decoders.ByteFallback()]
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(special)
    return _save(folder, tokenizer, {"bos_token": "<s>", "eos_token": "</s>"} | config)


def write_kimi_tokenizer(folder: Path, **config: Any) -> Path:
    """A tiktoken.model. As in Kimi's, the tool-call marker is reserved but not special."""
    tokens = [bytes([byte]) for byte in range(256)] + KIMI_MERGES
    added = {
        len(tokens) + i: {"content": content, "special": "tool" not in content}
        for i, content in enumerate(KIMI_SPECIAL)
    }
    defaults = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "eos_token": "[EOS]"}
    _save(folder, None, defaults | config)
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    return folder


def _save(folder: Path, tokenizer: Tokenizer | None, config: dict[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    if tokenizer is not None:
        tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    return folder
