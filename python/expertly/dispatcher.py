"""Shares one engine among any number of batches and open streams."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from expertly import _core
from expertly.errors import Error
from expertly.local_loop import Condition, LocalLoop
from expertly.loop import Command
from expertly.outputs import Piece
from expertly.request import Request

Deliver = Callable[[Piece], None]
Watch = Callable[[int, int], None]  # of a batch's finished completions, and its tokens


class Dispatcher(LocalLoop):
    """It steps while anybody waits for a token, and each piece goes where its request said.

    Any thread may call `generate`, `stream` and `pause`. The other methods are commands.
    """

    def __init__(self, engine: _core.LLM, nudge: Command = lambda: None) -> None:
        """`nudge` ends a step that is only waiting for ranks, so that a command need not wait too."""
        super().__init__()
        self._engine, self._nudge = engine, nudge
        self._running: dict[int, tuple[Request, Deliver]] = {}
        self._batched: set[int] = set()  # those that `generate` waits for
        self._paused_by: threading.Thread | None = None
        self._paused_by_matcher = False  # which stands for every thread that waits for tokens
        self._failure: BaseException | None = None  # of the last step, until its waiters have heard
        self._unread: Iterator[tuple[int, _core.Generated]] = iter(())  # of the last step
        self._report: _core.Report | None = None  # while its events are being handed out
        self._abandoned: deque[list[Request]] = deque()
        self.start()

    def start(self) -> None:
        super().start()
        super().post(self._abort_abandoned)  # a fork does not get the commands that its parent had posted

    @property
    def paused(self) -> bool:
        return self._paused_by is not None

    @property
    def runnable(self) -> bool:
        return bool(self._running) and self._paused_by is None and self.awaited

    def post(self, command: Command, when: Condition | None = None) -> None:
        super().post(command, when)
        self._nudge()

    def between_batches(self) -> bool:
        """The condition for most commands. A batch has the engine to itself, so that its bits repeat."""
        return not self._batched or self.paused

    def generate(self, requests: list[Request], watch: Watch | None) -> None:
        """Returns once they have all ended."""
        finished: list[Piece] = []

        def deliver(piece: Piece) -> None:
            if piece.finish_reason:
                finished.append(piece)

        def begin() -> int:
            self.submit(requests, deliver, in_runs=True)
            self._batched.update(each.ticket for each in requests if each.ticket in self._running)
            return self._engine.stats().generated_tokens

        def tick() -> None:
            if watch:
                watch(len(finished), self.call(self._engine.stats).generated_tokens - earlier)

        with self._aborting(requests):
            earlier = self.call(begin, self.between_batches)
            self._step_until(lambda: len(finished) == len(requests), tick)
            tick()

    def stream(self, requests: list[Request]) -> Generator[Piece, None, None]:
        """It may be left open, or passed to another thread."""
        inbox: deque[Piece] = deque()
        with self._aborting(requests):
            self.call(partial(self.submit, requests, inbox.append), self.between_batches)
            unfinished = len(requests)
            while unfinished:
                if not inbox:
                    self._step_until(inbox.__len__)
                piece = inbox.popleft()
                unfinished -= piece.finish_reason is not None
                yield piece

    def pause(self, mode: _core.Pause) -> None:
        caller = threading.current_thread()

        def pause() -> None:
            by_matcher = self._report is not None
            try:
                self._hand_out(partial(self._engine.pause, mode))
            finally:
                self._paused_by = caller if self._engine.paused else None
                self._paused_by_matcher = by_matcher and self.paused

        self.call(pause)

    def resume(self) -> None:
        self._engine.resume()
        self._paused_by, self._paused_by_matcher = None, False

    def submit(self, requests: list[Request], deliver: Deliver, in_runs: bool = False) -> None:
        """All of them, or if one is refused, none. With `in_runs`, most tokens need give no piece."""
        try:
            for request in requests:
                prompt = request.result.prompt_token_ids
                request.ticket = self._engine.submit(prompt, request.params, in_runs and request.takes_runs)
                self._running[request.ticket] = request, deliver
        except BaseException:
            for request in requests:
                self._drop(request)
            raise
        for request in requests:
            if request.matcher is not None:
                self._steer(request, None)

    def abort(self, requests: Iterable[Request]) -> None:
        """Gives a last piece to each that is unfinished."""
        for request in requests:
            self._end(request, "abort")

    def step(self) -> None:
        self._hand_out(self._engine.step)

    @contextmanager
    def _aborting(self, requests: list[Request]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.inside:
                self.abort(requests)
            else:
                self._abandoned.append(requests)
                self.post(self._abort_abandoned)
                if not isinstance(error, GeneratorExit):  # which may come from the garbage collector
                    self.call(lambda: None)  # the process must not exit in the middle of a step
            raise

    def _abort_abandoned(self) -> None:
        while self._abandoned:
            self.abort(self._abandoned.popleft())

    def _step_until(self, done: Condition, tick: Command | None = None) -> None:
        caller = threading.current_thread()

        def report() -> None:
            if self._failure:
                raise self._failure

        if self.inside:
            while not (done() or self.paused):
                self.step()
        else:
            self.call(report, lambda: done() or self._paused_by is caller or self._paused_by_matcher, tick)
        if not done():
            raise Error("this thread paused the engine, so it cannot wait for tokens: call resume()")

    def _hand_out(self, advance: Callable[[], _core.Report]) -> None:
        outer = self._report
        try:
            self._deliver_unread()  # a matcher that calls the engine must not overtake its own step's events
            self._report = advance()
            self._unread = enumerate(self._report.take_events())
            self._deliver_unread()
        except BaseException as error:
            if not self.ended:
                self._failure = error
                self.post(partial(setattr, self, "_failure", None))
            # Any stream may have lost a token of this step.
            for request, _ in list(self._running.values()):
                self._end(request, "error", f"a step that this request shared failed: {error!r}")
            raise
        finally:
            self._report = outer

    def _deliver_unread(self) -> None:
        if self._report is None:
            return
        runs = self._report.runs
        for place, event in self._unread:
            if (entry := self._running.get(event.request)) is None:
                continue  # it was cancelled while this was on its way
            request, deliver = entry
            if place in runs:
                request.extend(*runs[place])
            deliver(piece := request.add(event))
            if piece.finish_reason:
                self._drop(request)
            elif request.matcher is not None:
                self._steer(request, piece.token_id)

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
        if (ticket := request.ticket) is None or (entry := self._running.pop(ticket, None)) is None:
            return None
        self._engine.cancel(ticket)
        self._batched.discard(ticket)
        return entry[1]
