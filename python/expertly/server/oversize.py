"""Refuses a large body that cannot fit the context before it is parsed, which takes ten times its memory."""

import re

from expertly.offload import MEDIUM
from expertly.server.settings import MAX_COMPLETIONS
from expertly.text import ContextOverflow

# Quotes inside a JSON string are escaped, so these can only be keys, and never part of a user's text.
_TOKEN_IDS = re.compile(rb'"(?:prompt|input_ids|token_ids)"\s*:\s*(\[[\d\s,\[\]]*)')
_MESSAGE = b'"role":'


def require_room(body: bytes, context: int) -> None:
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
