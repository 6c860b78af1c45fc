"""Prometheus's view of the server and the engine."""

import asyncio
from collections.abc import Iterator

import numpy as np
from aiohttp import web
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from expertly.async_llm import AsyncLLM

_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
_SECONDS = [0.005 * 2**i for i in range(17)]
_GAUGES = {
    "running": "Sequences that hold KV pages.",
    "waiting": "Sequences that wait for their turn.",
    "pages": "Pages in the KV cache.",
    "free_pages": "Pages that hold nothing.",
    "cached_pages": "Pages that only the prefix cache holds.",
}
_COUNTERS = {
    "steps": "Forward passes.",
    "preemptions": "Times that a sequence gave up its pages.",
    "prompt_tokens": "Tokens of prompts, with those that were cached.",
    "cached_tokens": "Tokens of prompts that the prefix cache gave.",
    "generated_tokens": "Tokens sampled.",
}


class Metrics(Collector):
    def __init__(self, engine: AsyncLLM) -> None:
        self._engine = engine
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "expertly_requests", "Requests that ended.", ["route", "status"], registry=registry
        )
        self.duration = Histogram(
            "expertly_request_seconds", "To a reply's end.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.first_token = Histogram(
            "expertly_first_token_seconds", "To a request's first token.", buckets=_SECONDS, registry=registry
        )

    def collect(self) -> Iterator[Metric]:
        stats, llm = self._engine.stats, self._engine.llm
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"expertly_{name}", meaning, getattr(stats, name))
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"expertly_{name}", meaning, getattr(stats, name))
        yield GaugeMetricFamily("expertly_weight_version", "Refits committed.", llm.weight_version)
        yield GaugeMetricFamily("expertly_paused", "1 while the engine is paused.", llm.paused)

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
