"""A generating request's life: admission, the engine, and the reply."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field

from aiohttp import web

from expertly.async_llm import AsyncLLM, AsyncStream
from expertly.errors import Error
from expertly.outputs import Piece
from expertly.server.exchange import Exchange, Route
from expertly.server.metrics import Metrics
from expertly.server.model import Model
from expertly.server.settings import MAX_COMPLETIONS, Settings
from expertly.server.wire import Refusal, dumps, error_body, event, parse_json, read_body

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


@dataclass(eq=False)
class _Job:
    started: float | None = field(default_factory=time.monotonic)  # until its first piece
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
        self.metrics = Metrics(engine)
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
        self.require_available()
        job = _Job()
        self._reserve(job, 1)
        self._jobs.add(job)
        self.idle.clear()
        try:
            exchange = await asyncio.to_thread(lambda: route(self.model, parse_json(body)))
            self._reserve(job, self._completions(exchange))
            await self.gate.wait()
            if self.outage:
                raise Refusal(self.outage, 503)
            with await self.engine.submit(exchange.prompts, exchange.params) as stream:
                job.exchange, job.stream, exchange.results = exchange, stream, stream.results
                for name in job.aborts:
                    job.abort(name)
                if exchange.streamed:
                    return await self._stream(job, exchange, request)
                return await self._gather(job, exchange)
        except Error:
            if self.engine.llm.failure:  # a rank was lost while the engine was idle
                raise Refusal(self.engine.llm.failure, 503) from None
            raise
        finally:
            self._queued -= job.places
            self._jobs.remove(job)
            if not self._jobs:
                self.idle.set()

    def _completions(self, exchange: Exchange) -> int:
        n, most = exchange.params[0].n, min(MAX_COMPLETIONS, self.settings.max_queue)
        if n > self.settings.max_n:
            raise Refusal(f"n is {n}, and may be at most {self.settings.max_n}", param="n")
        if (count := n * len(exchange.prompts)) > most:
            raise Error(f"the request asks for {count} completions, and may ask for {most}")
        return count

    def _reserve(self, job: _Job, places: int) -> None:
        if self._queued - job.places + places > self.settings.max_queue:
            message = f"the queue is full: it has {self._queued} of {self.settings.max_queue} completions"
            raise Refusal(message, 429, code="queue_full")
        self._queued += places - job.places
        job.places = places

    async def _gather(self, job: _Job, exchange: Exchange) -> web.Response:
        assert job.stream is not None
        pieces: list[Piece] = []
        while more := self._checked(job, await job.stream.take()):
            pieces += more
        return web.json_response(text=await asyncio.to_thread(lambda: dumps(exchange.whole(pieces))))

    async def _stream(self, job: _Job, exchange: Exchange, request: web.Request) -> web.StreamResponse:
        """One write carries all that has come, so a loop that falls behind has less to do for each token."""
        assert job.stream is not None
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        bulky = exchange.params[0].prompt_logprobs is not None
        with suppress(ConnectionError):
            await response.prepare(request)
            try:
                while pieces := self._checked(job, await job.stream.take()):
                    events = (
                        await asyncio.to_thread(exchange.events, pieces) if bulky else exchange.events(pieces)
                    )
                    await response.write(events.encode())
                ending = exchange.closing()
            except Error as error:
                ending = event(error_body(error))
            await response.write_eof(f"{ending}data: [DONE]\n\n".encode())
        return response

    def _checked(self, job: _Job, pieces: list[Piece]) -> list[Piece]:
        if job.started is not None:
            self.metrics.first_token.observe(time.monotonic() - job.started)
            job.started = None
        if job.failure:
            raise Refusal(job.failure, 503)
        for piece in pieces:
            if piece.error:
                raise Refusal(piece.error, 503 if self.engine._step_failed else 422, code="generation_failed")
        return pieces
