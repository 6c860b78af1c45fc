"""A client for OpenAI's and Anthropic's routes that notes when each chunk of a reply arrives."""

import asyncio
import json
import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from expertly import Error

# What a server can do to its client, including JSON of the wrong shape.
_FAULTS = (
    aiohttp.ClientError,
    asyncio.TimeoutError,
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
)


@dataclass
class Trace:
    """One request. The lists have an item for each chunk of output."""

    sent: float
    arrivals: list[float] = field(default_factory=list)
    totals: list[int | None] = field(default_factory=list)  # the tokens so far, if the chunks tell
    prompt_tokens: int = 0
    output_tokens: int | None = None
    finished: bool = False
    error: str | None = None

    def add(self, chunk: dict[str, Any], now: float) -> None:
        if error := chunk.get("error"):
            raise Error(_message(error))
        if "type" in chunk:
            self._add_event(chunk, now)
            return
        if usage := chunk.get("usage"):
            self.prompt_tokens, self.output_tokens = (
                int(usage["prompt_tokens"]),
                int(usage["completion_tokens"]),
            )
        if not chunk.get("choices"):
            return
        choice = chunk["choices"][0]
        ending = bool(choice.get("finish_reason"))
        self.finished |= ending
        total = self.output_tokens if usage else None
        if (logprobs := choice.get("logprobs")) and not usage:
            before = self.totals[-1] if self.totals else 0
            count = len(logprobs.get("tokens") or logprobs.get("content") or ())
            total = None if before is None else before + count

        # A token may have no text, so only a reply's bare opening and ending are passed over.
        delta = choice.get("delta") or {}
        has_output = choice.get("text") or logprobs or any(v for k, v in delta.items() if k != "role")
        if has_output or not (self.arrivals if ending else delta.get("role")):
            self.arrivals.append(now)
            self.totals.append(total)

    def _add_event(self, event: dict[str, Any], now: float) -> None:
        """Of Responses or Messages. Both give the usage at their end, and Messages at its start too."""
        kind = event["type"]
        if kind in ("error", "response.failed"):
            raise Error(_message(event.get("response", event)))
        self.finished |= kind in ("response.completed", "response.incomplete", "message_delta")
        if kind.endswith((".delta", "block_delta")) or (self.finished and not self.arrivals):
            self.arrivals.append(now)
            self.totals.append(None)
        if usage := (event.get("response") or event.get("message") or event).get("usage"):
            counts = [count or 0 for name, count in usage.items() if name.endswith("input_tokens")]
            self.prompt_tokens, self.output_tokens = sum(counts) or self.prompt_tokens, usage["output_tokens"]


class Server:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise Error(f"--url is {url!r}: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise Error(f"--url is {url!r}, and must be an address such as http://127.0.0.1:8000")
        self.url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = timeout

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(sock_connect=self._timeout, sock_read=self._timeout),
        )

    async def first_model(self, session: aiohttp.ClientSession) -> str:
        try:
            async with session.get(f"{self.url}/models", allow_redirects=False) as response:
                await _check_status(response)
                return str(json.loads(await response.read())["data"][0]["id"])
        except (Error, *_FAULTS) as error:
            raise Error(f"cannot get a model's name from {self.url}/models: {_describe(error)}") from None

    async def stream(self, session: aiohttp.ClientSession, route: str, body: dict[str, Any]) -> Trace:
        data = aiohttp.JsonPayload(body)
        trace = Trace(time.perf_counter())
        try:
            async with session.post(f"{self.url}/{route}", data=data, allow_redirects=False) as response:
                await _check_status(response)
                await _read_events(response.content, trace)
        except (Error, *_FAULTS) as error:
            trace.error = _describe(error)
        return trace


async def _read_events(content: aiohttp.StreamReader, trace: Trace) -> None:
    rest = b""
    while data := await content.readany():
        now = time.perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()) != b"[DONE]":
                trace.add(json.loads(event.decode()), now)
    if not trace.finished:
        raise Error("the stream ended without a finish reason")
    if trace.output_tokens is None:
        raise Error("the stream had no usage")


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = await response.text(errors="replace")
        try:
            text = _message(json.loads(text))
        except ValueError:
            text = _message(text)
        raise Error(f"HTTP {response.status}: {text}")


def _message(error: Any) -> str:
    """One line from an error body, which servers nest in different ways."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return " ".join(str(error).split())[:200]


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {_message(error)}"
