"""Hypothesis against the Python parser of a refit's description. Usage: description.py SECONDS"""

import copy
import sys
import time
from collections import Counter
from typing import Any

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import expertly as ex

SIZES = st.sampled_from([-1, 0, 1, 2, 32, 64, 256, 260, 2**31 - 1, 2**31, 2**63, 2**64]) | st.integers()
WORDS = st.sampled_from(["host", "cuda", "bfloat16", "uint8", "int64", "experts.down_proj", "x.inv_freq"])
TEXTS = WORDS | st.text(st.characters(exclude_categories=()), max_size=8)  # with lone surrogates
VALUES = st.lists(SIZES, max_size=9) | st.recursive(
    SIZES | TEXTS | st.none() | st.booleans() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=4,
)


def places(value: Any) -> list[tuple[Any, Any]]:
    """Each container in `value`, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    return [place for key in keys for place in [(value, key), *places(value[key])]]


def main(seconds: float) -> None:
    moe = ex.create_moe(2, 32, 32, ex.Routing(1), weight_format="nvfp4", device="cpu")
    shapes = {"gate.weight": (2, 32), "experts.gate_up_proj": (2, 64, 32), "experts.down_proj": (2, 32, 32)}
    weights = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    outcomes: Counter[str] = Counter()

    @settings(max_examples=1000, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.tuples(st.integers(0, 999), VALUES | st.just(...)), min_size=1, max_size=3))
    def check(changes: list[tuple[int, Any]]) -> None:
        holder = [copy.deepcopy(good)]
        for index, value in changes:
            container, key = (found := places(holder))[-1 - index % len(found)]
            if value is not ...:
                container[key] = copy.deepcopy(value)
            elif container is not holder:
                del container[key]
        moe.load_weights(weights)
        try:
            with moe.refit(partial=True) as refit:
                refit.load_shared(holder[0])
            outcomes["loaded"] += 1
        except ex.Error:
            outcomes["refused"] += 1

    with ex.SharedBucket(32768, "cpu") as bucket:
        good = bucket.pack(weights)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            check()
    print(dict(outcomes))


if __name__ == "__main__":
    main(float(sys.argv[1]))
