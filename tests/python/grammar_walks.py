"""Random replies under a grammar's mask."""

import numpy as np


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little"))


def walk(matcher, tokenizer, ends, seed):
    """The tokens of a whole reply, less the end token. The odds favour those that close things."""
    random, tokens = np.random.default_rng(seed), []
    closers = {*tokenizer.markers.values(), *ends}
    for _ in range(5000):
        choices = allowed(matcher).tolist()
        closing = [t for t in choices if t in closers or tokenizer.token_bytes(t) in (b'"', b"}", b"]", b",")]
        token = int(random.choice(closing if closing and random.random() < 0.3 else choices))
        matcher.accept(token)
        if token in ends:
            return tokens
        tokens.append(token)
    raise AssertionError(f"the reply did not end: {tokenizer.decode(tokens, skip_special_tokens=False)}")


def fits(matcher, tokens):
    for token in tokens:
        if token not in allowed(matcher):
            return False
        matcher.accept(token)
    return True
