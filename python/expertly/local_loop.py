"""The loop in the caller's process: a thread serves it, and all other threads send it commands."""

from __future__ import annotations

import atexit
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

from expertly.loop import Command, Loop

Value = TypeVar("Value")
Condition = Callable[[], object]  # which only the loop's thread can make true
_Posted = tuple[Condition | None, Command]

_TICK_SECONDS = 0.5
_CLOSING_SECONDS = 5  # the garbage collector may be holding up the very thread that a step waits for
_loops: weakref.WeakSet[LocalLoop] = weakref.WeakSet()


@atexit.register
def _close_loops() -> None:
    """It is registered on import, so it runs after a program's own handlers, which may wait for an engine."""
    for loop in list(_loops):
        loop.close()


class LocalLoop(Loop):
    """A command runs as soon as its condition holds. Those with the same condition keep their order."""

    def __init__(self) -> None:
        super().__init__()
        self._queues: dict[int, queue.SimpleQueue[_Posted]] = {}  # by process id
        self._arrivals: queue.SimpleQueue[_Posted]  # this process's
        self._pending: list[_Posted] = []
        self._listeners: list[Callable[[], None]] = []
        self._thread: threading.Thread | None = None
        self._idle = False  # the thread is waiting for a command
        self._loan = threading.RLock()
        self._borrower: threading.Thread | None = None
        _loops.add(self)

    @property
    def awaited(self) -> bool:
        """Whether anybody is waiting for steps."""
        return bool(self._pending or self._listeners)

    @property
    def inside(self) -> bool:
        """Whether this thread may touch the engine. Any may, once the loop has ended."""
        return self.ended or threading.current_thread() in (self._thread, self._borrower)

    def start(self) -> None:
        own: queue.SimpleQueue[_Posted] = queue.SimpleQueue()
        if self._queues.setdefault(os.getpid(), own) is own:  # or another thread came first
            self._pending, self._listeners, self._idle, self._loan = [], [], False, threading.RLock()
            self._arrivals = own
            self._thread = threading.Thread(target=self.serve, name="expertly-engine", daemon=True)
            self._thread.start()

    def post(self, command: Command, when: Condition | None = None) -> None:
        """The command must not raise. This never waits, so an event loop or a finaliser may call it."""
        if os.getpid() not in self._queues:  # a fork has none of its parent's threads
            self.start()
        self._queues[os.getpid()].put((when, command))

    def call(
        self,
        work: Callable[[], Value],
        when: Condition | None = None,
        tick: Command | None = None,
        interrupt: Command | None = None,
    ) -> Value:
        """Waits for the result, and meanwhile calls `tick` now and then.

        Ctrl-C withdraws work that has not begun. Other work may be using the caller's memory, so Ctrl-C
        calls `interrupt`, and waits on. A second one leaves.
        """
        if self.inside:
            return work()
        errand = Errand(work)
        try:
            self.post(errand.run, when)
            errand.wait(tick)
        except BaseException:
            if not errand.withdraw():
                if interrupt:
                    interrupt()
                errand.wait()
            raise
        return errand.result()

    def borrow(self, work: Callable[[], Value], when: Condition | None = None) -> Value:
        """As `call`, but an idle loop lets the caller do the work, which must not give the loop any.

        It is for a refit's many buckets: waking a thread twice for each took up to a sixth of its time.
        """
        with self._loan:
            if self._idle and not self.inside:
                try:
                    self._borrower = threading.current_thread()
                    return work()
                finally:
                    self._borrower = None
        return self.call(work, when)

    def attach(self, listener: Callable[[], None]) -> None:
        """As a command. The loop now steps unasked, and calls this after commands and after each step."""
        if not self._listeners:
            self.fault = None
        self._listeners.append(listener)

    def detach(self, listener: Callable[[], None]) -> None:
        self._listeners.remove(listener)

    def close(self) -> None:
        """Ends the thread, which then no longer keeps the engine's memory."""
        if self._thread and self._thread.is_alive():
            self.post(self._stop)
            if not self.inside:
                self._thread.join(_CLOSING_SECONDS)
        else:
            self._stop()

    def take(self, wait: bool) -> Iterable[Command]:
        return self._ready(wait) if wait or self._pending or self._arrivals.qsize() else ()

    def _ready(self, wait: bool) -> Iterator[Command]:
        arrivals, pending = self._arrivals, self._pending
        if wait and self._first_ready() is None:
            self._idle = True
            pending.append(arrivals.get())
            with self._loan:
                self._idle = False
        pending.extend(arrivals.get() for _ in range(arrivals.qsize()))
        while (place := self._first_ready()) is not None:
            yield pending.pop(place)[1]

    def publish(self) -> None:
        for listener in self._listeners.copy():
            listener()

    def _first_ready(self) -> int | None:
        for place, (ready, _) in enumerate(self._pending):
            if ready is None or ready():
                return place
        return None

    def _stop(self) -> None:
        self.ended = True


class Errand(Generic[Value]):
    """A command whose caller waits. Unlike a Future, it has no lock that Ctrl-C could leave held.

    It keeps neither its work nor its outcome once they are taken, since they may hold much memory.
    """

    def __init__(self, work: Callable[[], Value]) -> None:
        self._work = [work]  # whoever pops it has begun it, or withdrawn it
        self._values: list[Value] = []
        self._errors: list[BaseException] = []
        self.over = False
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    @property
    def failed(self) -> bool:
        return bool(self._errors)

    def run(self) -> None:
        try:
            self._values.append(self._work.pop()())
        except BaseException as error:  # also if it was withdrawn, and then nobody looks
            self._errors.append(error)
        self.over = True
        self._bell.put(None)

    def withdraw(self) -> bool:
        with suppress(IndexError):
            self._work.pop()
            return True
        return False

    def wait(self, tick: Command | None = None) -> None:
        """It wakes now and then, since a signal that another thread took does not end a wait."""
        while not self.over:
            try:
                self._bell.get(timeout=_TICK_SECONDS)
                continue
            except queue.Empty:
                pass
            if tick:
                tick()

    def result(self) -> Value:
        if self._errors:
            raise self._errors.pop()
        return self._values.pop()
