"""Writes replies. The event loop makes only small ones itself, so that none stalls the others."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress

from aiohttp import web

from expertly.errors import Error
from expertly.offload import offload
from expertly.outputs import Piece
from expertly.server.exchange import Exchange
from expertly.server.model import Model
from expertly.server.wire import encode

Pieces = AsyncIterator[list[Piece]]

_JSON_HEADERS = {"Content-Type": "application/json; charset=utf-8"}
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_ON_THE_LOOP = 1 << 15  # bytes of events: a few milliseconds at most
_CHUNK = 1 << 20  # bytes of a whole reply that are made before any is sent
_SCORE = 32  # about the bytes of a token with its log-probability
_TOKEN_ID = 8


async def send_stream(
    request: web.Request, model: Model, exchange: Exchange, batches: Pieces
) -> web.StreamResponse:
    """One write carries all that has come, so a loop that falls behind has less to do for each token."""

    def render(pieces: list[Piece]) -> bytes:
        return exchange.events(pieces).encode()

    response, estimate, data = web.StreamResponse(headers=_STREAM_HEADERS), _Estimate(model, exchange), b""
    with suppress(ConnectionError):
        await response.prepare(request)
        try:
            async for pieces in batches:
                size = max(estimate.of(pieces), len(data))  # SGLang's chunks repeat all that came before.
                data = render(pieces) if size < _ON_THE_LOOP else await offload(size, render, pieces)
                await response.write(data)
            ending = exchange.closing()
        except Error as error:
            ending = exchange.failure(error)
        await response.write_eof(f"{ending}{exchange.END}".encode())
    return response


async def send_whole(
    request: web.Request, model: Model, exchange: Exchange, batches: Pieces
) -> web.StreamResponse:
    pieces: list[Piece] = []
    estimate, size = _Estimate(model, exchange), 0
    async for more in batches:
        pieces += more
        size += estimate.of(more)
    return await send_json(request, size, lambda: exchange.whole(pieces))


async def send_json(request: web.Request, size: int, make: Callable[[], object]) -> web.StreamResponse:
    """A large value goes out in chunks as it is encoded, so it takes little memory and lets others in."""
    chunks = _chunks(make)
    data, more = await offload(size, next, chunks)
    if not more:
        return web.Response(body=data, headers=_JSON_HEADERS)
    response = web.StreamResponse(headers=_JSON_HEADERS)
    with suppress(ConnectionError):
        await response.prepare(request)
        while more:
            await response.write(data)
            data, more = await offload(max(size, _CHUNK), next, chunks)
        await response.write_eof(data)
    return response


def _chunks(make: Callable[[], object]) -> Iterator[tuple[bytes, bool]]:
    """Each with whether more follow."""
    value, chunk = make(), bytearray()
    for part in encode(iter(value) if isinstance(value, list) else value):  # a batch, reply by reply
        chunk += part.encode()
        if len(chunk) >= _CHUNK:
            yield bytes(chunk), True
            chunk.clear()
    yield bytes(chunk), False


class _Estimate:
    """The bytes that some more pieces may add to a reply, on any route."""

    def __init__(self, model: Model, exchange: Exchange) -> None:
        info = model.llm.info
        self._exchange = exchange
        self._expert_bytes = 4 * info.layers * info.moe.routing.top_k if info.moe else 0
        self._begun: set[tuple[int, int]] = set()

    def of(self, pieces: list[Piece]) -> int:
        size = 0
        for piece in pieces:
            size += _SCORE * (1 + len(piece.top_logprobs or ()))
            size += 0 if piece.candidates is None else _TOKEN_ID * len(piece.candidates)
            if piece.finish_reason or (piece.index, piece.choice) not in self._begun:
                self._begun.add((piece.index, piece.choice))
                size += self._about_all_tokens(piece)
        return size

    def _about_all_tokens(self, piece: Piece) -> int:
        """A completion's first and last pieces may bring the prompt, its scores, and the experts."""
        params, result = self._exchange.params[piece.index], self._exchange.results[piece.index]
        each = 4 + params.return_experts * self._expert_bytes
        if params.prompt_logprobs is not None:
            each += _SCORE * (1 + params.prompt_logprobs)
        return each * (len(result.prompt_token_ids) + len(result.outputs[piece.choice].token_ids))
