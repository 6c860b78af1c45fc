"""Seeds for verl's `full_determinism`: the same in every run, and different for each sample of a prompt."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import count

_REMEMBERED = 1 << 16  # distinct requests; a prompt's samples arrive together


class Seeds:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._arrivals = lru_cache(_REMEMBERED)(lambda _request: count())

    def draw(self, step: int | None, request_id: str, prompt_ids: Sequence[int]) -> int:
        """verl's default trainer names every request "det-0", so equal requests are told apart by a count."""
        request = _digest(self._seed, step, request_id, *prompt_ids)
        return _digest(request, next(self._arrivals(request)))


def _digest(*values: object) -> int:
    """Unlike hash(), it is the same in every process."""
    text = " ".join(map(str, values))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")
