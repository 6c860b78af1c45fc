"""Shares one engine among any number of open streams."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable

import numpy as np

from expertly import _core
from expertly.errors import Error
from expertly.loop import Courier, Loop
from expertly.outputs import Piece
from expertly.request import Request

Deliver = Callable[[Piece], None]


class Dispatcher(Loop):
    """Whoever needs a token runs a step for all, and each piece goes where its request said.

    The lock is never held across a yield, so a stream may be left open or passed to another thread.
    """

    def __init__(self, engine: _core.LLM) -> None:
        super().__init__()
        self._engine = engine
        self._running: dict[int, tuple[Request, Deliver]] = {}
        self._pausers: list[None] = []  # an entry for each thread that wants the lock in order to pause
        self._paused_by: threading.Thread | None = None
        self._listeners: list[Callable[[], None]] = []
        self._thread: threading.Thread | None = None  # serves the loop while anyone listens

    @property
    def paused(self) -> bool:
        return self._paused_by is not None

    @property
    def runnable(self) -> bool:
        return bool(self._running) and self._paused_by is None and not self._pausers

    def attach(self, listener: Callable[[], None]) -> None:
        """Until it is detached, a thread serves the loop, and calls it after commands and after each step."""
        with self.lock:
            self._listeners.append(listener)
            if not (self._thread and self._thread.is_alive()):  # a fork leaves it dead
                self.fault = None
                self._thread = threading.Thread(target=self._serve, name="expertly-engine", daemon=True)
                self._thread.start()

    def detach(self, listener: Callable[[], None]) -> threading.Thread | None:
        """As a command. After the last listener, it returns the thread, which is about to end."""
        with self.lock:
            self._listeners.remove(listener)
            ending, self._thread = (None, self._thread) if self._listeners else (self._thread, None)
            return ending

    def publish(self) -> None:
        for listener in self._listeners.copy():
            listener()

    def run(self, requests: list[Request]) -> Generator[Piece, None, None]:
        inbox: deque[Piece] = deque()

        def arrived() -> bool:
            if not inbox and self._paused_by and self._paused_by is threading.current_thread():
                raise Error("this thread paused the engine, so it cannot wait for tokens: call resume()")
            return bool(inbox)

        try:
            self.submit(requests, inbox.append)
            unfinished = len(requests)
            while unfinished:
                if not inbox:
                    self.run_until(arrived)
                piece = inbox.popleft()
                unfinished -= piece.finish_reason is not None
                yield piece
        finally:
            if isinstance(threading.current_thread(), Courier):  # where the garbage collector happened to run
                threading.Thread(target=self.abort, args=[requests], daemon=True).start()
            else:
                self.abort(requests)

    def submit(self, requests: list[Request], deliver: Deliver) -> None:
        """All of them, or if one is refused, none."""
        prompts = [request.result.prompt_token_ids for request in requests]
        tickets: list[int] = []
        with self.lock:
            try:
                # Ctrl-C cannot come between a submission and extend()'s keeping its ticket.
                tickets.extend(map(self._engine.submit, prompts, [request.params for request in requests]))
                for request, ticket in zip(requests, tickets, strict=True):
                    request.ticket = ticket
                    self._running[ticket] = request, deliver
            except BaseException:
                for ticket in tickets:
                    self._engine.cancel(ticket)
                    self._running.pop(ticket, None)
                raise
            for request in requests:
                if request.matcher is not None:
                    self._steer(request, None)

    def abort(self, requests: Iterable[Request]) -> None:
        """Gives a last piece to each that is unfinished."""
        with self.lock:
            for request in requests:
                self._end(request, "abort")

    def step(self) -> None:
        with self.lock:
            self._hand_out(self._engine.step)

    def pause(self, mode: _core.Pause) -> None:
        self._pausers.append(None)
        try:
            with self.lock:
                self._hand_out(lambda: self._engine.pause(mode))
        finally:
            with self.lock:
                self._paused_by = threading.current_thread() if self._engine.paused else None
                self._pausers.pop()
                self._wake()

    def resume(self) -> None:
        with self.lock:
            self._engine.resume()
            self._paused_by = None
            self._wake()

    def _serve(self) -> None:
        self.serve(lambda: self._thread is threading.current_thread())

    def _wake(self) -> None:
        self.lock.notify_all()
        if self._thread:
            self.post(lambda: None)

    def _hand_out(self, advance: Callable[[], list[_core.Generated]]) -> None:
        try:
            for event in advance():
                if (entry := self._running.get(event.request)) is None:
                    continue  # the garbage collector has just closed its stream
                request, deliver = entry
                deliver(piece := request.add(event))
                if piece.finish_reason:
                    self._drop(request)
                elif request.matcher is not None:
                    self._steer(request, piece.token_id)
        except BaseException as error:
            # Any stream may have lost a token of this step.
            for request, _ in list(self._running.values()):
                self._end(request, "error", f"a step that this request shared failed: {error!r}")
            raise

    def _steer(self, request: Request, token: int | None) -> None:
        assert request.matcher is not None
        assert request.ticket is not None
        try:
            if token is not None:
                request.matcher.accept(token)
            if self._defer_masks(request, request.ticket):
                return
            mask = np.ascontiguousarray(request.matcher.mask())
            if mask.dtype not in (np.int32, np.uint32):
                raise Error(f"its mask is {mask.dtype}, and must be int32")
            self._engine.allow_tokens(request.ticket, mask.view(np.int32).reshape(-1))
        except Exception as error:
            self._end(request, "error", f"the matcher failed: {error}")

    def _defer_masks(self, request: Request, ticket: int) -> bool:
        """Tells the engine how far it may draw without masks. True if that covers the next token."""
        drawn = len(request.completion.token_ids)
        until = min(drawn + getattr(request.matcher, "free_tokens", 0), request.params.max_tokens)
        if until > max(drawn, request.unmasked_tokens):
            self._engine.defer_masks(ticket, until)
            request.unmasked_tokens = until
        return drawn < request.unmasked_tokens

    def _end(self, request: Request, reason: str, error: str | None = None) -> None:
        if deliver := self._drop(request):
            deliver(request.end(reason, error))

    def _drop(self, request: Request) -> Deliver | None:
        if request.ticket is None or request.ticket not in self._running:
            return None
        self._engine.cancel(request.ticket)
        return self._running.pop(request.ticket, (None, None))[1]
