"""A running server: its throughput, and how long its clients wait."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from expertly import Error
from expertly.bench.serve_client import Server, Trace

# Each is one token in most vocabularies.
WORDS = "the of and to in is that it was for on are as with they at be this from have or by one had not but"
_ROUTES = {
    "ids": "completions",
    "text": "completions",
    "chat": "chat/completions",
    "responses": "responses",
    "messages": "messages",
}


@dataclass(frozen=True)
class Load:
    streams: int
    requests: int
    prompts: str  # a key of _ROUTES
    prompt_tokens: int
    vocab_size: int
    fields: dict[str, Any]

    def __post_init__(self) -> None:
        if self.prompts not in _ROUTES:
            raise Error(f"--prompts is {self.prompts!r}, and must be one of {', '.join(_ROUTES)}")
        if self.fields.get("n", 1) != 1:
            raise Error(f"n is {self.fields['n']!r}, but a stream is timed as one reply; use --streams")

    @property
    def route(self) -> str:
        return _ROUTES[self.prompts]

    def bodies(self, model: str) -> Iterator[dict[str, Any]]:
        """Unseeded, so that a second run finds nothing in the server's prefix cache either."""
        random, words = np.random.default_rng(), WORDS.split()
        usage = {"stream_options": {"include_usage": True}} if self.route.endswith("completions") else {}
        common = {"model": model, "stream": True} | usage | self.fields
        if self.prompts == "responses":
            common["max_output_tokens"] = common.pop("max_tokens")
        offset = int(random.integers(self.vocab_size))
        for i in range(self.requests + 1):
            first = (offset + i) % self.vocab_size
            size = self.vocab_size if self.prompts == "ids" else len(words)
            rest = random.integers(size, size=self.prompt_tokens - 1).tolist()
            if self.prompts == "ids":
                yield common | {"prompt": [first, *rest]}
                continue
            text = " ".join([str(first)[::-1], *(words[word] for word in rest)])
            if self.prompts in ("chat", "messages"):
                yield common | {"messages": [{"role": "user", "content": text}]}
            else:
                yield common | {"input" if self.prompts == "responses" else "prompt": text}


def measure(server: Server, model: str | None, load: Load) -> dict[str, Any]:
    return asyncio.run(_measure(server, model, load))


async def _measure(server: Server, model: str | None, load: Load) -> dict[str, Any]:
    async with server.session() as session:
        model = model or await server.first_model(session)
        bodies = load.bodies(model)
        if error := (await server.stream(session, load.route, next(bodies))).error:
            raise Error(f"the first request to {server.url}/{load.route} failed: {error}")

        async def client() -> list[Trace]:
            return [await server.stream(session, load.route, body) for body in bodies]

        streams = min(load.streams, load.requests)
        start, cpu_start = time.perf_counter(), time.process_time()
        traces = await asyncio.gather(*(client() for _ in range(streams)))
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    figures = summarize([trace for some in traces for trace in some], seconds)
    return {"model": model, "streams": streams, **figures, "client_cpu_share": cpu_seconds / seconds}


def summarize(traces: Sequence[Trace], seconds: float) -> dict[str, Any]:
    good = [trace for trace in traces if trace.error is None]
    output_tokens = sum(trace.output_tokens or 0 for trace in good)
    gaps = np.concatenate([[], *(np.diff(trace.arrivals) for trace in good)])
    waits, tokens = np.concatenate([[[], []], *map(_token_waits, good)], axis=1)
    return {
        "requests": len(traces),
        "failed": len(traces) - len(good),
        "errors": dict(Counter(trace.error for trace in traces if trace.error is not None).most_common()),
        "seconds": seconds,
        "prompt_tokens": sum(trace.prompt_tokens for trace in good),
        "output_tokens": output_tokens,
        "chunks": sum(len(trace.arrivals) for trace in good),
        "output_tokens_per_s": output_tokens / seconds,
        "first_token_ms": _percentiles([trace.arrivals[0] - trace.sent for trace in good]),
        "between_tokens_ms": _percentiles(waits, tokens),
        "between_chunks_ms": _percentiles(gaps),
    }


def facts(figures: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "model", figures["model"]
    yield (
        "requests",
        "{requests} on {streams} streams in {seconds:.2f} s, {failed} failed".format_map(figures),
    )
    yield "tokens", "{prompt_tokens} in, {output_tokens} out in {chunks} chunks".format_map(figures)
    yield "output", f"{figures['output_tokens_per_s']:.1f} tokens/s"
    for name in ("first token", "between tokens", "between chunks"):
        if wait := figures[f"{name.replace(' ', '_')}_ms"]:
            yield name, "p50 {p50:.2f} ms, p99 {p99:.2f} ms".format_map(wait)
    yield "client", f"{figures['client_cpu_share']:.0%} of a core"
    for error, count in list(figures["errors"].items())[:5]:
        yield f"{count} failed", error


def _token_waits(trace: Trace) -> Any:
    """For each read but the first, the wait for each of its tokens, and their count."""
    times, reads = np.unique(trace.arrivals, return_inverse=True)  # Chunks may arrive together.
    gaps, tokens = np.diff(times), np.bincount(reads, _chunk_tokens(trace))[1:]
    return gaps[tokens > 0] / tokens[tokens > 0], tokens[tokens > 0]


def _chunk_tokens(trace: Trace) -> Any:
    """The tokens in each chunk: as the chunks tell, or else an even share of the reply's."""
    totals = [total for total in trace.totals if total is not None]
    if len(totals) == len(trace.arrivals):
        return np.diff([0, *totals])
    return np.full(len(trace.arrivals), (trace.output_tokens or 0) / len(trace.arrivals))


def _percentiles(seconds: Any, weights: Any = None) -> dict[str, float] | None:
    """By nearest rank, in milliseconds."""
    if not len(seconds):
        return None
    order = np.argsort(seconds)
    ranks = np.cumsum(np.ones(len(order)) if weights is None else weights[order])
    return {
        f"p{p}": 1e3 * float(seconds[order[np.searchsorted(ranks, ranks[-1] * p / 100)]]) for p in (50, 99)
    }
