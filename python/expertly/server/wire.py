"""JSON in and out, and errors in OpenAI's form."""

import json
from typing import Any, NoReturn

from aiohttp import web

from expertly.errors import Error
from expertly.server.settings import MAX_JSON_DEPTH

Json = dict[str, Any]

# All ASCII, so that a lone surrogate from a request cannot spoil a reply.
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Error):
    """An error with an HTTP status. A plain Error is a 400."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None):
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def error_body(error: Error) -> Json:
    refusal = _as_refusal(error)
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(refusal.status, kind)
    return {
        "error": {"message": str(error)[:1000], "type": kind, "param": refusal.param, "code": refusal.code}
    }


def error_response(error: Error, **more: object) -> web.Response:
    status = _as_refusal(error).status
    headers = _ERROR_HEADERS.get(status)
    return web.json_response(error_body(error) | more, status=status, headers=headers, dumps=dumps)


def event(value: object) -> str:
    return f"data: {dumps(value)}\n\n"


async def read_body(request: web.Request) -> bytes:
    limit = request.client_max_size
    try:
        if (request.content_length or 0) <= limit:
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except (web.RequestPayloadError, ConnectionError) as error:
        raise Error(f"the body cannot be read: {error}") from None
    raise Refusal(f"the body is over the limit of {limit} bytes", 413)


def parse_json(data: bytes | str, name: str = "the body") -> Any:
    too_deep = Error(f"{name} is nested more than {MAX_JSON_DEPTH} deep")
    try:
        text = data.decode("utf-8-sig") if isinstance(data, bytes) else data
        value = json.loads(text, parse_constant=_refuse_constant)
    except ValueError as error:
        raise Error(f"{name} is not JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH and _depth(value) > MAX_JSON_DEPTH:
        raise too_deep
    return value


def _as_refusal(error: Error) -> Refusal:
    return error if isinstance(error, Refusal) else Refusal(str(error))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while nested := [each for each in level if isinstance(each, dict | list)]:
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth
