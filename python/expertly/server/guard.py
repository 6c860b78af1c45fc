"""What every request passes through: the key, the browser's questions, and errors in its API's own form."""

import hmac
import logging
import time

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from expertly.errors import Error
from expertly.server import messages
from expertly.server.service import Service
from expertly.server.wire import Refusal, error_body, refusal_response

_OPEN_ROUTES = ("/health", "/ping", "/")  # The page is the same for all, and asks for the key itself.
_CLIENT_LEFT = 499  # as in nginx's logs


def _is_servers_failure(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


# For aiohttp, which logs a traceback for what it cannot parse, such as a router's probe for HTTP/2.
protocol_log = logging.getLogger("expertly.http")
protocol_log.addFilter(_is_servers_failure)


class Guard:
    def __init__(self, service: Service) -> None:
        self._settings, self._metrics = service.settings, service.metrics

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        route = request.match_info.route.resource
        name, started, status = route.canonical if route else "unknown", time.monotonic(), _CLIENT_LEFT
        try:
            response = await self._respond(request, handler, guarded=name not in _OPEN_ROUTES)
            status = response.status
            return response
        finally:
            self._metrics.requests.labels(name, status).inc()
            self._metrics.duration.labels(name).observe(time.monotonic() - started)

    async def allow_origin(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add(hdrs.VARY, hdrs.ORIGIN)
        if self._from_allowed_origin(request):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = request.headers[hdrs.ORIGIN]

    async def _respond(self, request: web.Request, handler: Handler, guarded: bool) -> web.StreamResponse:
        failure: Error
        try:
            if request.method == "OPTIONS" and self._from_allowed_origin(request):
                return _preflight(request)
            if guarded:
                self._require_key(request)
            return await handler(request)
        except Error as error:
            failure = error
        except web.HTTPException as error:
            failure = Refusal(f"{request.method} {request.path}: {error.reason}", error.status)
        except Exception:
            logging.getLogger("expertly").exception("%s %s failed", request.method, request.path)
            failure = Refusal("the server failed; its log has the cause", 500)
        # Its frames hold the request's body, and would keep it until the next collection of cycles.
        failure.__traceback__ = failure.__context__ = None
        body = messages.error_body if request.path.startswith("/v1/messages") else error_body
        return refusal_response(failure, body(failure))

    def _from_allowed_origin(self, request: web.Request) -> bool:
        origin, allowed = request.headers.get(hdrs.ORIGIN), self._settings.allowed_origins
        return origin is not None and any(each.rstrip("/") in (origin, "*") for each in allowed)

    def _require_key(self, request: web.Request) -> None:
        if (key := self._settings.api_key) is not None:
            scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
            offered = token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
            if not any(given.isascii() and hmac.compare_digest(given, key) for given in offered):
                raise Refusal("the API key is missing or wrong", 401, code="invalid_api_key")


def _preflight(request: web.Request) -> web.Response:
    """A browser asks this without the key."""
    headers = {
        hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST",
        hdrs.ACCESS_CONTROL_ALLOW_HEADERS: request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, ""),
        hdrs.ACCESS_CONTROL_MAX_AGE: "600",
    }
    return web.Response(headers=headers)
