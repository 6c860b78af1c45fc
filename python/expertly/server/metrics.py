"""Prometheus's view of the server and the engine."""

import asyncio
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from aiohttp import web
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from expertly.async_llm import AsyncLLM

_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
_SECONDS = [0.005 * 2**i for i in range(17)]
_STEP_SECONDS = [step / 10**digits for digits in (4, 3, 2, 1) for step in (10, 15, 20, 30, 50, 75)]
_LENGTHS = [step * 10**digits for digits in range(6) for step in (1, 2, 5)]


class Series(NamedTuple):
    meaning: str
    vllm_name: str | None = None  # under which it also appears, for dashboards that were made for vLLM
    bounds: Sequence[float] = ()  # of a histogram's buckets


_GAUGES = {
    "running": Series("Sequences that hold KV pages.", "num_requests_running"),
    "waiting": Series("Sequences that wait for their turn.", "num_requests_waiting"),
    "pages": Series("Pages in the KV cache."),
    "free_pages": Series("Pages that hold nothing."),
    "cached_pages": Series("Pages that only the prefix cache holds."),
    "cache_use": Series("The share of the pages that running sequences hold.", "kv_cache_usage_perc"),
    "weight_version": Series("Refits committed."),
    "paused": Series("1 while the engine is paused."),
}
_COUNTERS = {
    "steps": Series("Forward passes."),
    "preemptions": Series("Times that a sequence gave up its pages.", "num_preemptions"),
    "prompt_tokens": Series("Tokens of prompts, with those that were cached.", "prompt_tokens"),
    "cached_tokens": Series("Tokens of prompts that the prefix cache gave.", "prefix_cache_hits"),
    "generated_tokens": Series("Tokens sampled.", "generation_tokens"),
    "drafted_tokens": Series("Drafts that were verified.", "spec_decode_num_draft_tokens"),
    "accepted_tokens": Series("Drafts that were kept.", "spec_decode_num_accepted_tokens"),
}
_HISTOGRAMS = {
    "first_token_seconds": Series("To a request's first token.", "time_to_first_token_seconds", _SECONDS),
    "between_tokens_seconds": Series(
        "From a token to the next.", "inter_token_latency_seconds", _STEP_SECONDS
    ),
    "seconds_per_token": Series(
        "A completion's mean time between tokens.", "request_time_per_output_token_seconds", _STEP_SECONDS
    ),
    "queue_seconds": Series("To a completion's first step.", "request_queue_time_seconds", _SECONDS),
    "prefill_seconds": Series("From there to its first token.", "request_prefill_time_seconds", _SECONDS),
    "decode_seconds": Series("From its first token to its last.", "request_decode_time_seconds", _SECONDS),
    "completion_seconds": Series("To a completion's end.", "e2e_request_latency_seconds", _SECONDS),
    "prompt_length": Series("A completion's prompt, in tokens.", "request_prompt_tokens", _LENGTHS),
    "output_length": Series("A completion's tokens.", "request_generation_tokens", _LENGTHS),
    "longest_output_length": Series("A request's longest.", "request_max_num_generation_tokens", _LENGTHS),
}
_FINISHED = Series("Completions that ended.", "request_success")
_LOOKED_UP = Series("Tokens of prompts that were looked up in the prefix cache.", "prefix_cache_queries")


class Metrics(Collector):
    """Only the event loop records, so the histograms that every token meets need no lock."""

    def __init__(self, engine: AsyncLLM, model_name: str) -> None:
        self._engine = engine
        self._vllm_labels = {"model_name": model_name, "engine": "0"}
        self._counts = {name: [0] * (len(series.bounds) + 1) for name, series in _HISTOGRAMS.items()}
        self._sums = dict.fromkeys(_HISTOGRAMS, 0.0)
        self.finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "expertly_requests", "Requests that ended.", ["route", "status"], registry=registry
        )
        self.duration = Histogram(
            "expertly_request_seconds", "To a reply's end.", ["route"], buckets=_SECONDS, registry=registry
        )

    def observe(self, name: str, value: float, times: int = 1) -> None:
        self._counts[name][bisect_left(_HISTOGRAMS[name].bounds, value)] += times
        self._sums[name] += value * times

    def collect(self) -> Iterator[Metric]:
        for family, series in self._families():
            yield family
            if series.vllm_name:
                yield self._for_vllm(family, series)
        prompts = CounterMetricFamily("looked_up", "", self._engine.stats.prompt_tokens)
        yield self._for_vllm(prompts, _LOOKED_UP)

    def _families(self) -> Iterator[tuple[Metric, Series]]:
        stats, llm = self._engine.stats, self._engine.llm
        more = {
            "cache_use": 1 - (stats.free_pages + stats.cached_pages) / stats.pages if stats.pages else 0,
            "weight_version": llm.weight_version,
            "paused": llm.paused,
        }
        for name, series in _GAUGES.items():
            value = more[name] if name in more else getattr(stats, name)
            yield GaugeMetricFamily(f"expertly_{name}", series.meaning, value), series
        for name, series in _COUNTERS.items():
            yield CounterMetricFamily(f"expertly_{name}", series.meaning, getattr(stats, name)), series
        for name, series in _HISTOGRAMS.items():
            bounds = [*(str(float(bound)) for bound in series.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(self._counts[name]), strict=True))
            yield HistogramMetricFamily(f"expertly_{name}", series.meaning, buckets, self._sums[name]), series
        finished = CounterMetricFamily("expertly_completions", _FINISHED.meaning, labels=["finished_reason"])
        for reason, count in self.finished.items():
            finished.add_metric([reason], count)
        yield finished, _FINISHED

    def _for_vllm(self, family: Metric, series: Series) -> Metric:
        twin = Metric(f"vllm:{series.vllm_name}", series.meaning, family.type)
        for sample in family.samples:
            name = twin.name + sample.name.removeprefix(family.name)
            twin.add_sample(name, self._vllm_labels | sample.labels, sample.value)
        return twin

    async def scrape(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._registry), headers=_HEADERS)

    async def scrape_experts(self, _: web.Request) -> web.Response:
        """Apart from the rest, because a model has thousands of these series."""
        load = await self._engine.call(self._engine.llm.expert_load)
        collector = _ExpertLoad(load, self._engine.llm.info.moe_layer_ids)
        return web.Response(body=await asyncio.to_thread(generate_latest, collector), headers=_HEADERS)


class _ExpertLoad(Collector):
    def __init__(self, load: NDArray[np.int64], layers: list[int]) -> None:
        self._load, self._layers = load, layers

    def collect(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily("expertly_expert_tokens", "Tokens computed.", labels=["layer", "expert"])
        for (row, expert), count in np.ndenumerate(self._load):
            tokens.add_metric([str(self._layers[row]), str(expert)], int(count))
        yield tokens
