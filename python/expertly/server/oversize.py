"""Refuses a large body that cannot fit the context before it is parsed, which takes ten times its memory."""

import re
from collections.abc import Iterator
from itertools import pairwise

from pydantic_core import from_json

from expertly.offload import MEDIUM
from expertly.server.settings import MAX_COMPLETIONS
from expertly.text import ContextOverflow, Tokenizer

# Quotes inside a JSON string are escaped, so these can only be keys, and never part of a user's text.
_TOKEN_IDS = re.compile(rb'"(?:prompt|input_ids|token_ids)"\s*:\s*(\[[\d\s,\[\]]*)')
_TEXT = re.compile(rb'"(?:prompt|text|content|input)"\s*:\s*(?:\[\s*)?(?=")')
_MESSAGE = b'"role":'
_BYTES_PER_TOKEN = 12  # of a text, enough to show that most overflow


def require_room(body: bytes, context: int, tokenizer: Tokenizer | None) -> None:
    """Counts token ids, and messages, of which each takes a token. The tokenizer judges long texts."""
    if len(body) < MEDIUM or b'"truncate_prompt_tokens"' in body:
        return
    counts = [body.count(_MESSAGE)]
    for prompts in _TOKEN_IDS.finditer(body):
        counts += (
            prompt.partition(b"]")[0].count(b",") + 1 for prompt in prompts[1].split(b"[", MAX_COMPLETIONS)
        )
    if max(counts) > context:
        raise ContextOverflow(max(counts), context, exact=False)
    if tokenizer:
        for text in _starts_of_long_texts(body, max(MEDIUM, _BYTES_PER_TOKEN * context)):
            tokenizer.check(text, context)


def _starts_of_long_texts(body: bytes, size: int) -> Iterator[str]:
    for start, end in pairwise([*(key.end() for key in _TEXT.finditer(body)), len(body)]):
        if end - start > size:
            try:
                yield from_json(body[start : start + size], allow_partial="trailing-strings")
            except ValueError:
                continue  # The body's parser says what is wrong.
