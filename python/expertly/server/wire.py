"""JSON in and out, and errors in OpenAI's form."""

import io
import json
from collections.abc import Iterator
from typing import Any, NoReturn

from aiohttp import web

from expertly.errors import DeviceError, Error
from expertly.offload import MEDIUM
from expertly.server.settings import MAX_JSON_DEPTH
from expertly.text import ContextOverflow

Json = dict[str, Any]

# All ASCII, so that a lone surrogate from a request cannot spoil a reply.
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_SLICE = 64  # items of a list that are encoded at once
# The parser holds the GIL throughout, unless it calls back into Python.
_YIELDING: Json = {"parse_int": lambda digits: int(digits), "object_hook": lambda value: value}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Error):
    """An error with an HTTP status. A plain Error is a 400."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None):
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def error_body(error: Error) -> Json:
    refusal = as_refusal(error)
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(refusal.status, kind)
    return {
        "error": {"message": str(refusal)[:1000], "type": kind, "param": refusal.param, "code": refusal.code}
    }


def error_response(error: Error, **more: object) -> web.Response:
    return refusal_response(error, error_body(error) | more)


def refusal_response(error: Error, body: Json) -> web.Response:
    status = as_refusal(error).status
    return web.json_response(body, status=status, headers=_ERROR_HEADERS.get(status), dumps=dumps)


def as_refusal(error: Error) -> Refusal:
    if isinstance(error, ContextOverflow):
        # LangChain looks for the code in the message.
        return Refusal(f"{error} (context_length_exceeded)", code="context_length_exceeded")
    if isinstance(error, DeviceError):
        return Refusal(str(error), 503)
    return error if isinstance(error, Refusal) else Refusal(str(error))


def encode(value: object) -> Iterator[str]:
    """JSON in parts, since one call of `dumps` holds the GIL throughout. An iterator stands for a list."""
    if isinstance(value, dict) and value:
        for i, (key, item) in enumerate(value.items()):
            yield f"{',' if i else '{'}{dumps(str(key))}:"
            yield from encode(item)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for i, item in enumerate(value):
            yield "," if i else ""
            yield from encode(item)
        yield "]"
    elif isinstance(value, list) and len(value) > _SLICE:
        for start in range(0, len(value), _SLICE):
            yield ("," if start else "[") + dumps(value[start : start + _SLICE])[1:-1]
        yield "]"
    else:
        yield dumps(value)


def event(value: object) -> str:
    return f"data: {dumps(value)}\n\n"


def large_event(value: object) -> str:
    return "".join(["data: ", *encode(value), "\n\n"])


async def read_body(request: web.Request) -> bytes:
    """Unlike aiohttp's own read(), this leaves no copy with the request."""
    limit, body = request.client_max_size, io.BytesIO()
    size = request.content_length or 0
    try:
        while size <= limit and (chunk := await request.content.readany()):
            body.write(chunk)
            size = body.tell()
    except (web.RequestPayloadError, ConnectionError) as error:
        raise Error(f"the body cannot be read: {error}") from None
    if size > limit:
        raise Refusal(f"the body is over the limit of {limit} bytes", 413)
    return body.getvalue()


def parse_json(data: bytes | str, name: str = "the body") -> Any:
    too_deep = Error(f"{name} is nested more than {MAX_JSON_DEPTH} deep")
    try:
        text = data.decode("utf-8-sig") if isinstance(data, bytes) else data
        value = json.loads(text, parse_constant=_refuse_constant, **_YIELDING if len(text) > MEDIUM else {})
    except ValueError as error:
        raise Error(f"{name} is not JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH and _depth(value) > MAX_JSON_DEPTH:
        raise too_deep
    return value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while nested := [each for each in level if isinstance(each, dict | list)]:
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth
