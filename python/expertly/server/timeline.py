"""One request's times and lengths, for the metrics."""

import time
from dataclasses import dataclass

from expertly.outputs import Piece, Result
from expertly.server.metrics import Metrics


@dataclass(slots=True)
class _Tokens:
    first: float  # when they came
    latest: float


class Timeline:
    """Times are the event loop's, so they are those that a client sees."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._arrived = self._submitted = time.monotonic()
        self._results: list[Result] = []
        self._tokens: dict[tuple[int, int], _Tokens] = {}  # of each completion that has any
        self._unfinished = 0

    def submitted(self, results: list[Result]) -> None:
        self._submitted, self._results = time.monotonic(), results
        self._unfinished = sum(len(result.outputs) for result in results)

    def add(self, pieces: list[Piece]) -> None:
        now, counts = time.monotonic(), dict[tuple[int, int], int]()
        for piece in pieces:
            if piece.token_id is not None or piece.finish_reason == "length":
                place = piece.index, piece.choice
                counts[place] = counts.get(place, 0) + 1
        for place, count in counts.items():
            if tokens := self._tokens.get(place):  # Tokens that come together share their wait.
                self._metrics.observe("between_tokens_seconds", (now - tokens.latest) / count, count)
                tokens.latest = now
            else:
                self._begin(place, now)
                self._metrics.observe("between_tokens_seconds", 0, count - 1)
        for piece in pieces:
            if piece.finish_reason:
                self._finish(piece, now)

    def close(self) -> None:
        """What is unfinished has lost its client, or has failed with another completion."""
        self._metrics.finished["abort"] += self._unfinished
        self._unfinished = 0

    def _begin(self, place: tuple[int, int], now: float) -> None:
        observe = self._metrics.observe
        if not self._tokens:
            observe("first_token_seconds", now - self._arrived)
        self._tokens[place] = _Tokens(now, now)
        in_engine = self._results[place[0]].outputs[place[1]].queue_seconds
        queued = min(self._submitted + in_engine, now) - self._arrived
        observe("queue_seconds", queued)
        observe("prefill_seconds", now - self._arrived - queued)

    def _finish(self, piece: Piece, now: float) -> None:
        assert piece.finish_reason is not None
        observe, result = self._metrics.observe, self._results[piece.index]
        length = len(result.outputs[piece.choice].token_ids)
        self._metrics.finished[piece.finish_reason] += 1
        self._unfinished -= 1
        observe("completion_seconds", now - self._arrived)
        observe("prompt_length", len(result.prompt_token_ids))
        observe("output_length", length)
        if tokens := self._tokens.get((piece.index, piece.choice)):
            observe("decode_seconds", now - tokens.first)
            if length > 1:
                observe("seconds_per_token", (now - tokens.first) / (length - 1))
        if not self._unfinished:
            lengths = (len(output.token_ids) for result in self._results for output in result.outputs)
            observe("longest_output_length", max(lengths))
