"""Shares one engine among any number of open streams."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator

from expertly import _core
from expertly.errors import Error
from expertly.outputs import Piece
from expertly.request import Request

Inbox = deque[Piece | Error]


class Dispatcher:
    """Whichever stream needs a token runs a step for them all.

    The lock is never held across a yield, so a stream may be left open or passed to another thread.
    """

    def __init__(self, engine: _core.LLM, lock: threading.RLock) -> None:
        self._engine = engine
        self._lock = lock
        self._running: dict[int, tuple[Request, Inbox]] = {}

    def run(self, requests: list[Request]) -> Iterator[Piece]:
        inbox: Inbox = deque()
        tickets: list[int] = []
        try:
            with self._lock:
                for request in requests:
                    tickets.append(self._engine.submit(request.result.prompt_token_ids, request.params))
                    self._running[tickets[-1]] = request, inbox
            unfinished = len(requests)
            while unfinished:
                with self._lock:
                    while not inbox:
                        self._step()
                piece = inbox.popleft()
                if isinstance(piece, Error):
                    raise piece
                unfinished -= piece.finish_reason is not None
                yield piece
        finally:
            with self._lock:
                for ticket in tickets:
                    self._cancel(ticket)

    def _step(self) -> None:
        try:
            for generated in self._engine.step():
                if (entry := self._running.get(generated.request)) is None:
                    continue  # the garbage collector has just closed its stream
                request, inbox = entry
                inbox.append(piece := request.add(generated))
                if piece.finish_reason:
                    self._cancel(generated.request)
        except BaseException as error:
            # Any stream may have lost a token of this step.
            for ticket, (_, inbox) in list(self._running.items()):
                inbox.append(Error(f"a step that this stream shared failed: {error!r}"))
                self._cancel(ticket)
            raise

    def _cancel(self, ticket: int) -> None:
        self._engine.cancel(ticket)
        self._running.pop(ticket, None)
