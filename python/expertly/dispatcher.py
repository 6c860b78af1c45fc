"""Shares one engine among any number of batches and open streams."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import partial

import numpy as np

from expertly import _core
from expertly.errors import DeviceError, Error
from expertly.local_loop import Condition, Errand, LocalLoop
from expertly.loop import Command
from expertly.outputs import Piece
from expertly.ranks.remote import RemoteLLM
from expertly.request import Request

Watch = Callable[[int, int], None]  # of a batch's finished completions, and its tokens

_LINE_SECONDS = 0.2  # at most, after which a command waits on, since it also hears of a pause


class Dispatcher(LocalLoop):
    """It steps while anybody waits for a token, and each piece goes where its request said.

    Any thread may call `generate`, `stream` and `pause`. The other methods are commands.
    """

    def __init__(self, engine: _core.LLM, remote: RemoteLLM | None = None) -> None:
        """`remote` is the engine again, if it has ranks. A step then only waits for their reports."""
        super().__init__()
        self._engine, self._remote = engine, remote
        self._ranks = remote.team if remote else None
        self._running: dict[int, Request] = {}
        self._batched: set[int] = set()  # those that `generate` waits for
        self._paused_by: threading.Thread | None = None
        self._paused_by_matcher = False  # which stands for every thread that waits for tokens
        self._failure: BaseException | None = None  # of the last step, until its waiters have heard
        self._events = _core.EventReader()
        self._handing_out = False  # a step's events, so any call comes from a matcher
        self._abandoned: deque[list[Request]] = deque()
        self.start()
        if self._ranks:
            self._ranks.on_stop(self.wake)

    def start(self) -> None:
        super().start()
        super().post(self._abort_abandoned)  # a fork does not get the commands that its parent had posted

    @property
    def paused(self) -> bool:
        return self._paused_by is not None

    @property
    def runnable(self) -> bool:
        """Ranks step whether or not anybody waits, so the loop keeps up with them.

        Once they have failed it steps even in a pause, since that ends every request with their error.
        """
        if self._ranks:
            return bool(self._running) and (not self.paused or self._ranks.failure is not None)
        return bool(self._running) and not self.paused and self.awaited

    def wake(self) -> None:
        self.post(lambda: None)

    @property
    def reported_stats(self) -> _core.EngineStats | None:
        """The ranks' latest, which any thread may read. None for an engine in this process."""
        return self._remote.stats() if self._remote else None

    def post(self, command: Command, when: Condition | None = None) -> None:
        super().post(command, when)
        if self._ranks:
            self._ranks.line.nudge()

    def publish(self) -> None:
        super().publish()
        if self._ranks:
            self._ranks.line.wake_readers()

    def subscribe(self, listener: Callable[[], None], bell: _core.Bell) -> None:
        """As `attach`, but after a step of the ranks that needs no Python, only the bell is rung."""
        self.attach(listener)
        if self._ranks:
            self._ranks.line.attach(bell)

    def unsubscribe(self, listener: Callable[[], None], bell: _core.Bell) -> None:
        self.detach(listener)
        if self._ranks:
            self._ranks.line.detach(bell)

    def between_batches(self) -> bool:
        """The condition for most commands. A batch has the engine to itself, so that its bits repeat."""
        return not self._batched or self.paused

    def generate(self, requests: list[Request], watch: Watch | None) -> None:
        """Returns once they have all ended."""
        endings, earlier = _core.Inbox(len(requests)), list[int]()

        def begin() -> None:
            self.submit(requests, endings, pieces=False)
            self._batched.update(each.ticket for each in requests if each.ticket in self._running)
            earlier.append(self._engine.stats().generated_tokens)

        def tick() -> None:
            if watch and earlier:
                watch(len(endings), self.call(self._engine.stats).generated_tokens - earlier[0])

        try:
            self._begin_and_step(begin, lambda: not endings.unfinished, tick)
            tick()
        except BaseException as error:
            self._abandon(requests, error)
            raise

    def stream(self, requests: list[Request], owner: object) -> Generator[Piece, None, None]:
        """It may be left open, or passed to another thread. Until it ends, it keeps `owner` alive."""
        inbox = _core.Inbox(len(requests))
        try:
            begin = partial(self.submit, requests, inbox, results=False)
            self._begin_and_step(begin, lambda: inbox or not requests)
            if self._ranks:  # waiting on their line costs less than a command
                self._ranks.line.feed(inbox, _LINE_SECONDS)
            while True:
                for piece in inbox:  # noqa: UP028 (`yield from` would pass send() on to the inbox)
                    yield piece
                if not (inbox.unfinished or inbox):
                    break
                if self._ranks and self._ranks.failure:
                    raise DeviceError(self._ranks.failure)
                if not inbox:
                    self._step_until(inbox.__len__)
        except BaseException as error:
            self._abandon(requests, error)
            raise
        if self._ranks and any(request.completion.error for request in requests):
            self._ranks.require_running()  # one may have died while nobody was waiting

    def pause(self, mode: _core.Pause) -> None:
        caller = threading.current_thread()

        def pause() -> None:
            by_matcher = self._handing_out
            try:
                self._hand_out(partial(self._engine.pause, mode))
            finally:
                self._paused_by = caller if self._engine.paused else None
                self._paused_by_matcher = by_matcher and self.paused

        self.call(pause)

    def resume(self) -> None:
        self._engine.resume()
        self._paused_by, self._paused_by_matcher = None, False

    def submit(
        self, requests: list[Request], inbox: _core.Inbox, *, pieces: bool = True, results: bool = True
    ) -> None:
        """All of them, or if one is refused, none. The options are those of `Request.deliver_to`."""
        try:
            for request in requests:
                request.deliver_to(inbox, pieces, results)
                request.ticket = self._engine.submit(
                    request.result.prompt_token_ids, request.params, request.takes_runs
                )
                self._running[request.ticket] = request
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
        if self._ranks and self._arrivals.qsize():  # steps inside a command may have used up the nudge
            self._ranks.line.nudge()
        if self._remote and not self._pending:  # whose conditions are tried after each step
            self._hand_out(partial(self._remote.step, self._events))
        else:
            self._hand_out(self._engine.step)

    def _abandon(self, requests: list[Request], error: BaseException) -> None:
        """Not a contextmanager: in Python 3.10, its traceback would keep the engine alive in a cycle."""
        if self.inside:
            return self.abort(requests)
        self._abandoned.append(requests)
        self.post(self._abort_abandoned)
        if not isinstance(error, GeneratorExit):  # which may come from the garbage collector
            self.call(lambda: None)  # the process must not exit in the middle of a step

    def _abort_abandoned(self) -> None:
        while self._abandoned:
            self.abort(self._abandoned.popleft())

    def _begin_and_step(self, begin: Command, done: Condition, tick: Command | None = None) -> None:
        """The caller does not wake between the two, which would delay the first token."""
        if self.inside:
            begin()
            return self._step_until(done)
        errand = Errand(begin)
        try:
            self.post(errand.run, self.between_batches)
            self._step_until(lambda: errand.failed or (errand.over and done()), tick)
        finally:
            errand.withdraw()
        errand.result()

    def _step_until(self, done: Condition, tick: Command | None = None) -> None:
        caller = threading.current_thread()

        def report() -> None:
            if self._failure:
                raise self._failure

        if self.inside:
            while not (done() or self.paused):
                self._hand_out(self._engine.step)
        else:
            self.call(report, lambda: done() or self._paused_by is caller or self._paused_by_matcher, tick)
        if not done():
            raise Error("this thread paused the engine, so it cannot wait for tokens: call resume()")

    def _hand_out(self, advance: Callable[[], _core.Report]) -> None:
        outer, self._handing_out = self._handing_out, True
        try:
            if outer:  # a matcher that calls the engine must not overtake its own step's events
                self._deliver_unread()
            self._events.begin(advance())
            self._deliver_unread()
        except BaseException as error:
            if not self.ended:
                self._failure = error
                self.post(partial(setattr, self, "_failure", None))
            # Any stream may have lost a token of this step.
            for request in list(self._running.values()):
                self._end(request, "error", f"a step that this request shared failed: {error!r}")
            raise
        finally:
            self._handing_out = outer

    def _deliver_unread(self) -> None:
        while unread := self._events.next():
            event, run = unread
            if (request := self._running.get(ticket := event.request)) is None:
                continue  # it was cancelled while this was on its way
            if run:
                request.extend(*run)
            piece = request.add(event)
            if request.gives_pieces or piece.finish_reason:
                request.inbox.add(piece)
            if piece.finish_reason:
                self._drop(request)
            elif request.matcher is not None:
                self._steer(request, piece.token_id)
            elif shortcut := request.shortcut():
                self._events.open_shortcut(ticket, shortcut)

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
        if self._drop(request):
            request.inbox.add(request.end(reason, error))

    def _drop(self, request: Request) -> bool:
        if (ticket := request.ticket) is None or self._running.pop(ticket, None) is None:
            return False
        self._engine.cancel(ticket)
        self._events.close_shortcut(ticket)
        self._batched.discard(ticket)
        return True
