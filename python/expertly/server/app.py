"""The routes, what guards them, and the server's start and end."""

import asyncio
import gc
import os
import resource
import signal
import sys
import threading
import time
import warnings
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.resources import files

from aiohttp import web

import expertly
from expertly.async_llm import AsyncLLM
from expertly.errors import Error
from expertly.llm import LLM
from expertly.sampling import SamplingParams
from expertly.server import rollouts, tokens
from expertly.server.body import Body, refuse
from expertly.server.chat import ChatCompletions
from expertly.server.completions import Completions
from expertly.server.guard import Guard, protocol_log
from expertly.server.messages import Messages, count_tokens
from expertly.server.responses import Responses
from expertly.server.service import Service
from expertly.server.settings import Settings
from expertly.server.wire import Json, Refusal, parse_json, read_body

_GRACE_SECONDS = 3.0  # after a second signal, for the aborted replies to go out
# The page may talk to this server and to nothing else.
_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data:; frame-ancestors 'none'"
)


class AbortRequest(Body):
    rid: str = ""
    abort_all: bool = False


class Server:
    url: str  # once it listens

    def __init__(self, service: Service) -> None:
        self._service = service
        self._created = int(time.time())
        guard, settings = Guard(service), service.settings
        self.app = web.Application(middlewares=[guard.middleware], client_max_size=settings.max_body_bytes)
        if settings.allowed_origins:
            self.app.on_response_prepare.append(guard.allow_origin)
        self.app.add_routes(
            [
                web.post("/v1/completions", partial(service.answer, Completions)),
                web.post("/v1/chat/completions", partial(service.answer, ChatCompletions)),
                web.post("/v1/responses", partial(service.answer, Responses)),
                web.post("/v1/messages", partial(service.answer, Messages)),
                web.post("/v1/messages/count_tokens", partial(service.look_up, count_tokens)),
                web.post("/tokenize", partial(service.look_up, tokens.tokenize)),
                web.post("/detokenize", partial(service.look_up, tokens.detokenize)),
                web.get("/tokenizer_info", self._tokenizer_info),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.get("/version", self._version),
                web.get("/", self._page),
                web.get("/health", self._health),
                web.get("/ping", self._health),
                web.post("/ping", self._health),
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

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list(map(self._card, self._service.model.names))})

    async def _model(self, request: web.Request) -> web.Response:
        self._service.model.require_name(name := request.match_info["name"])
        return web.json_response(self._card(name))

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "expertly"}
        return card | {"max_model_len": self._service.model.llm.max_context}

    async def _tokenizer_info(self, _: web.Request) -> web.Response:
        return web.json_response(tokens.tokenizer_info(self._service.model))

    async def _version(self, _: web.Request) -> web.Response:
        return web.json_response({"version": expertly.__version__})

    async def _page(self, _: web.Request) -> web.Response:
        page = files("expertly.server").joinpath("page.html").read_text("utf-8")
        headers = {"Content-Security-Policy": _PAGE_POLICY}
        return web.Response(text=page, content_type="text/html", headers=headers)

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
        asked = AbortRequest.parse(parse_json(await read_body(request)))
        if not (asked.rid or asked.abort_all):
            refuse("rid", "or abort_all is required")
        self._service.abort(None if asked.abort_all else asked.rid)
        await self._service.engine.call(lambda: None)  # Commands run in order, so the aborts are done.
        return web.json_response({})


@asynccontextmanager
async def listening(llm: LLM, settings: Settings) -> AsyncIterator[Server]:
    """Serves during the block. What is unfinished at its end is aborted."""
    async with AsyncLLM(llm) as engine:
        service = Service(engine, settings)
        if llm.tokenizer:
            await asyncio.to_thread(llm.tokenizer.prepare)
        server = Server(service)
        runner = web.AppRunner(
            server.app,
            handler_cancellation=True,
            auto_decompress=False,
            logger=protocol_log,
            access_log=None,
            shutdown_timeout=2,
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
    """Takes over the process until SIGTERM or Ctrl-C has drained it. A second signal ends any wait."""

    async def run() -> None:
        first, second = _signals()
        async with listening(llm, settings) as server:
            announce(server.url)
            # A template that never shows tools is no surprise, and gets no notice.
            unusual = llm.tokenizer and (llm._chat.reads("tools") or not llm.tokenizer.chat_templates)
            if unusual and llm._chat.notice:
                warnings.warn(llm._chat.notice, stacklevel=1)
            await first.wait()
            waits = [asyncio.create_task(server.drain()), asyncio.create_task(second.wait())]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # The engine's thread must get the GIL back well within a step, and no collection should outlast one.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    asyncio.run(run())


def _signals() -> tuple[asyncio.Event, asyncio.Event]:
    """For the first and the second."""
    first, second = asyncio.Event(), asyncio.Event()

    def handle() -> None:
        if first.is_set() and not second.is_set():
            second.set()
            # A thread that waits for a trainer, a disk or a step cannot be interrupted, only left behind.
            deadline = threading.Timer(_GRACE_SECONDS, os._exit, [0])
            deadline.daemon = True
            deadline.start()
        first.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, handle)
    return first, second
