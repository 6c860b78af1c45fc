"""The routes that reinforcement-learning frameworks call."""

from functools import partial

from aiohttp import web

from expertly.server import workers
from expertly.server.discovery import DiscoveryRoutes
from expertly.server.generate import Generate
from expertly.server.refit import RefitRoutes
from expertly.server.service import Service
from expertly.server.token_generate import TokenGenerate


def routes(service: Service) -> list[web.RouteDef]:
    refit = RefitRoutes(service).routes() if service.settings.enable_refit else []
    return [
        web.post("/generate", partial(service.answer, Generate)),
        web.post("/inference/v1/generate", partial(service.answer, TokenGenerate)),
        *DiscoveryRoutes(service).routes(),
        *workers.routes(),
        *refit,
    ]
