"""The routes, what guards them, and the server's start and end."""

import asyncio
import gc
import hmac
import logging
import resource
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from expertly.async_llm import AsyncLLM
from expertly.errors import Error
from expertly.llm import LLM
from expertly.sampling import SamplingParams
from expertly.server import rollouts
from expertly.server.chat import ChatCompletions
from expertly.server.completions import Completions
from expertly.server.fields import Fields
from expertly.server.openai import require_model
from expertly.server.service import Service
from expertly.server.settings import Settings
from expertly.server.wire import Json, Refusal, error_response, parse_json, read_body

_CLIENT_LEFT = 499  # as in nginx's logs


class Server:
    url: str  # once it listens

    def __init__(self, service: Service) -> None:
        self._service = service
        self._created = int(time.time())
        self.app = web.Application(middlewares=[self._guard], client_max_size=service.settings.max_body_bytes)
        self.app.add_routes(
            [
                web.post("/v1/completions", partial(service.answer, Completions)),
                web.post("/v1/chat/completions", partial(service.answer, ChatCompletions)),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.get("/health", self._health),
                web.get("/metrics", service.metrics.scrape),
                web.get("/metrics/experts", service.metrics.scrape_experts),
                web.post("/abort_request", self._abort_request),
                web.get("/health_generate", self._health_generate),
                web.get("/v1/loads", self._loads),
                *rollouts.routes(service),
            ]
        )

    async def drain(self) -> None:
        """Refuses new requests, and waits a while for the others."""
        self._service.draining = True
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._service.idle.wait(), self._service.settings.drain_timeout)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        route = request.match_info.route.resource
        name, started, status = route.canonical if route else "unknown", time.monotonic(), _CLIENT_LEFT
        try:
            response = await self._respond(request, handler, guarded=name != "/health")
            status = response.status
            return response
        finally:
            self._service.metrics.requests.labels(name, status).inc()
            self._service.metrics.duration.labels(name).observe(time.monotonic() - started)

    async def _respond(self, request: web.Request, handler: Handler, guarded: bool) -> web.StreamResponse:
        try:
            if guarded:
                self._require_key(request)
            return await handler(request)
        except Error as error:
            return error_response(error)
        except web.HTTPException as error:
            return error_response(Refusal(f"{request.method} {request.path}: {error.reason}", error.status))
        except Exception:
            logging.getLogger("expertly").exception("%s %s failed", request.method, request.path)
            return error_response(Refusal("the server failed; its log has the cause", 500))

    def _require_key(self, request: web.Request) -> None:
        if (key := self._service.settings.api_key) is not None:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and given.isascii() and hmac.compare_digest(given, key)):
                raise Refusal("the API key is missing or wrong", 401, code="invalid_api_key")

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._card()]})

    async def _model(self, request: web.Request) -> web.Response:
        require_model(self._service.model, request.match_info["name"])
        return web.json_response(self._card())

    def _card(self) -> Json:
        model = self._service.model
        card = {"id": model.name, "object": "model", "created": self._created, "owned_by": "expertly"}
        return card | {"max_model_len": model.llm.max_context}

    async def _health(self, _: web.Request) -> web.Response:
        service = self._service
        if service.draining or service.outage or service.engine._step_failed or service.engine.llm.failure:
            raise Refusal("the server is not serving", 503)  # Anyone may ask, so the cause is not told.
        return web.json_response({"status": "paused" if service.engine.llm.paused else "ok"})

    async def _health_generate(self, request: web.Request) -> web.Response:
        self._service.require_available()
        if not self._service.engine.llm.paused:
            (result,) = await self._service.engine.generate([[0]], SamplingParams(max_tokens=1))
            if error := result.outputs[0].error:
                raise Refusal(error, 503)
        return await self._health(request)

    async def _loads(self, _: web.Request) -> web.Response:
        stats = self._service.engine.stats
        return web.json_response(
            {"loads": [{"num_running_reqs": stats.running, "num_waiting_reqs": stats.waiting}]}
        )

    async def _abort_request(self, request: web.Request) -> web.Response:
        fields = Fields(parse_json(await read_body(request)))
        rid, everything = fields.take("rid", str, ""), fields.take("abort_all", bool, False)
        fields.finish()
        if not (rid or everything):
            fields.refuse("rid", "or abort_all is required")
        self._service.abort(None if everything else rid)
        await self._service.engine.call(lambda: None)  # Commands run in order, so the aborts are done.
        return web.json_response({})


@asynccontextmanager
async def listening(llm: LLM, settings: Settings) -> AsyncIterator[Server]:
    """Serves during the block. What is unfinished at its end is aborted."""
    async with AsyncLLM(llm) as engine:
        service = Service(engine, settings)
        server = Server(service)
        runner = web.AppRunner(
            server.app, handler_cancellation=True, auto_decompress=False, access_log=None, shutdown_timeout=2
        )
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, settings.host, settings.port, backlog=4096).start()
            except (OSError, UnicodeError) as error:
                raise Error(f"cannot listen on {settings.host!r}, port {settings.port}: {error}") from None
            host, port = runner.addresses[0][:2]
            server.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            yield server
        finally:
            service.draining = True
            service.abort()
            await runner.cleanup()


def serve(llm: LLM, settings: Settings, announce: Callable[[str], None]) -> None:
    """Takes over the process until SIGTERM or Ctrl-C has drained it. A second signal cuts the wait short."""

    async def run() -> None:
        signals: asyncio.Queue[None] = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
        async with listening(llm, settings) as server:
            announce(server.url)
            await signals.get()
            waits = [asyncio.create_task(server.drain()), asyncio.create_task(signals.get())]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # The engine's thread must get the GIL back well within a step, and no collection should outlast one.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    asyncio.run(run())
