"""sglang-router's list of workers, for trainers that are given this server as their router.

The list only ever names the server itself, as the caller reached it. A URL that it is sent is only compared.
"""

from typing import Literal

from aiohttp import web

from expertly.server.body import Body, refuse, shown
from expertly.server.wire import Json, parse_json, read_body


class _Registration(Body):
    url: str
    worker_type: Literal["regular"] = "regular"


def routes() -> list[web.RouteDef]:
    return [web.get("/workers", _workers), web.post("/workers", _register), web.get("/list_workers", _urls)]


async def _workers(request: web.Request) -> web.Response:
    return web.json_response({"workers": [_itself(request)], "total": 1})


async def _urls(request: web.Request) -> web.Response:
    """The form of miles' own router, and of sglang-router up to 0.2.1."""
    return web.json_response({"urls": [_itself(request)["url"]]})


async def _register(request: web.Request) -> web.Response:
    """Another engine is refused: it would be sent weights, and never a request."""
    url, own = _Registration.parse(parse_json(await read_body(request))).url, _itself(request)
    # Host headers leave out port 80, and trainers' URLs do not.
    if url.lower().rstrip("/").removesuffix(":80") != own["url"].lower().removesuffix(":80"):
        refuse(
            "url",
            f"is {shown(url)}, and this server's only worker is itself, {own['url']}: give the router and "
            "the engine the same address, or put several engines behind sglang-router",
        )
    return web.json_response(own)


def _itself(request: web.Request) -> Json:
    return {"id": "0", "url": f"http://{request.host}", "worker_type": "regular"}
