"""A generating request's life: admission, the engine, and the reply."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from expertly.async_llm import AsyncLLM, AsyncStream
from expertly.errors import Error
from expertly.offload import offload
from expertly.outputs import Piece
from expertly.server.exchange import Exchange, Route
from expertly.server.metrics import Metrics
from expertly.server.model import Model
from expertly.server.oversize import require_room
from expertly.server.replies import send_json, send_stream, send_whole
from expertly.server.settings import Settings
from expertly.server.timeline import Timeline
from expertly.server.wire import Json, Refusal, parse_json, read_body


@dataclass(eq=False)
class _Job:
    timeline: Timeline
    places: int = 0  # in the queue
    exchange: Exchange | None = None
    stream: AsyncStream | None = None
    failure: str | None = None  # the outage that aborted it
    aborts: set[str | None] = field(default_factory=set)  # that came before the stream

    def abort(self, name: str | None) -> None:
        if self.exchange is None or self.stream is None:
            self.aborts.add(name)
        elif name is None:
            self.stream.cancel()
        else:
            for index, names in enumerate(self.exchange.names):
                if name in names:
                    self.stream.cancel(index)


class Service:
    def __init__(self, engine: AsyncLLM, settings: Settings) -> None:
        self.engine = engine
        self.settings = settings
        self.model = Model(engine.llm, settings)
        self.metrics = Metrics(engine, settings.model_name)
        self.gate = asyncio.Event()  # while it is clear, new requests wait outside the engine
        self.gate.set()
        self.idle = asyncio.Event()
        self.idle.set()
        self.draining = False
        self.outage: str | None = None  # why the weights cannot be served
        self._jobs: set[_Job] = set()
        self._queued = 0

    def require_available(self) -> None:
        if self.draining:
            raise Refusal("the server is shutting down", 503)
        if reason := self.outage or self.engine.llm.failure:
            raise Refusal(reason, 503)

    def abort(self, name: str | None = None) -> None:
        """The requests that have this id, or all."""
        for job in self._jobs:
            job.abort(name)

    def fail(self, reason: str) -> None:
        """Until `outage` is cleared, /health and all requests get a 503, those that are waiting too."""
        self.outage = reason
        for job in self._jobs:
            job.failure = reason
            job.abort(None)

    async def answer(self, route: Route, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        with self._admitted() as job:
            exchange = await offload(len(body), self._exchange, route, body)
            del body  # It may be large, and the reply may take long.
            self.model.require_completions(places := exchange.params[0].n * len(exchange.prompts))
            self._reserve(job, places)
            await self.gate.wait()
            if self.outage:
                raise Refusal(self.outage, 503)
            with await self.engine.submit(exchange.prompts, exchange.params) as stream:
                job.exchange, job.stream, exchange.results = exchange, stream, stream.results
                job.timeline.submitted(stream.results)
                for name in job.aborts:
                    job.abort(name)
                send = send_stream if exchange.streamed else send_whole
                return await send(request, self.model, exchange, self._pieces(job, stream))

    async def look_up(self, route: Callable[[Model, Any], Json], request: web.Request) -> web.StreamResponse:
        """For a route that needs the tokenizer and not the engine. It has the same limits."""
        body = await read_body(request)
        with self._admitted():
            return await send_json(request, len(body), lambda: route(self.model, parse_json(body)))

    def _exchange(self, route: Route, body: bytes) -> Exchange:
        require_room(body, self.model.llm.max_context, self.model.llm.tokenizer)
        return route(self.model, parse_json(body))

    @contextmanager
    def _admitted(self) -> Iterator[_Job]:
        self.require_available()
        job = _Job(Timeline(self.metrics))
        self._reserve(job, 1)
        self._jobs.add(job)
        self.idle.clear()
        try:
            yield job
        except Error:
            if self.engine.llm.failure:  # a rank was lost while the engine was idle
                raise Refusal(self.engine.llm.failure, 503) from None
            raise
        finally:
            job.timeline.close()
            self._queued -= job.places
            self._jobs.remove(job)
            if not self._jobs:
                self.idle.set()

    def _reserve(self, job: _Job, places: int) -> None:
        if self._queued - job.places + places > self.settings.max_queue:
            message = f"the queue is full: it has {self._queued} of {self.settings.max_queue} completions"
            raise Refusal(message, 429, code="queue_full")
        self._queued += places - job.places
        job.places = places

    async def _pieces(self, job: _Job, stream: AsyncStream) -> AsyncIterator[list[Piece]]:
        while pieces := await stream.take():
            job.timeline.add(pieces)
            if job.failure:
                raise Refusal(job.failure, 503)
            for piece in pieces:
                if piece.error:
                    status = 503 if self.engine._step_failed else 422
                    raise Refusal(piece.error, status, code="generation_failed")
            yield pieces
