"""The routes that reinforcement-learning frameworks call."""

from functools import partial

from aiohttp import web

from expertly.server.fields import Fields
from expertly.server.generate import Generate
from expertly.server.refit import RefitRoutes
from expertly.server.service import Service


def routes(service: Service) -> list[web.RouteDef]:
    generate = partial(service.answer, lambda model, body: Generate(model, Fields(body)))
    refit = RefitRoutes(service).routes() if service.settings.enable_refit else []
    return [web.post("/generate", generate), *refit]
