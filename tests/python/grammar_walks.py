"""Random replies under a grammar's mask."""

import numpy as np

# Chance would never write these a byte at a time.
SPELT_OUT = ["</think>", "</parameter>", "<|end|>", "<tool_call>", "</tool_call>", "</arg_value>"]
SPELT_OUT += ["<|close|>argument<|sep|>", "<|close|>response<|sep|>", "<|close|>think<|sep|>"]
SPELT_OUT += ["</\uff5cDSML\uff5cparameter>", '<|"|>', "<channel|>"]
# These hold a marker, which is allowed only after the character before it.
AROUND_DSML = [
    "<\uff5cDSML\uff5cfunction_calls>",
    "<\uff5cDSML\uff5ctool_calls>",
    "</\uff5cDSML\uff5cparameter>",
]


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little"))


def walk(matcher, tokenizer, ends, seed):
    """The tokens of a whole reply, less the end token. The odds favour those that close things."""
    random, tokens = np.random.default_rng(seed), []
    spelling = []
    closers = {*tokenizer.markers.values(), *ends}
    for _ in range(5000):
        choices = allowed(matcher).tolist()
        closing = [t for t in choices if t in closers or tokenizer.token_bytes(t) in (b'"', b"}", b"]", b",")]
        token = int(random.choice(closing if closing and random.random() < 0.3 else choices))
        if not spelling and random.random() < 0.1:
            spelling = list(random.choice(SPELT_OUT).encode())
        if not spelling and "\uff5cDSML\uff5c" in tokenizer.markers and random.random() < 0.2:
            spelling = tokenizer.encode(str(random.choice(AROUND_DSML)))
        if spelling and spelling[0] in choices:
            token = spelling.pop(0)
        else:
            spelling = []
        matcher.accept(token)
        if token in ends:
            return tokens
        tokens.append(token)
    raise AssertionError(
        f"the reply did not end: {tokenizer.decode(tokens, skip_special_tokens=False)!a:.300}"
    )


def fits(matcher, tokens):
    for token in tokens:
        if token not in allowed(matcher):
            return False
        matcher.accept(token)
    return True
