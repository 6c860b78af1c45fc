"""The driver's end of the connection on which the first rank reports."""

from __future__ import annotations

import os
import select
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

_EPOLLEXCLUSIVE = 1 << 28  # some Pythons were built without its name


class SharedLine:
    """Two threads read it: the one in `wait` if there is one, and else the one in `serve`.

    So a step's report wakes only the loop, and nothing stays unread while the loop is busy or idle. Linux
    wakes the first of a socket's exclusive waiters. Waking both would cost only time.
    """

    def __init__(self, connection: Connection, read_one: Callable[[], None]) -> None:
        self._read_one, self._reading = read_one, threading.Lock()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self._waiter, self._server = select.epoll(), select.epoll()
        for each in (self._waiter, self._server):
            each.register(connection, select.EPOLLIN | _EPOLLEXCLUSIVE)
        self._nudged, self._nudge = pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for end in pipe:
            weakref.finalize(self, os.close, end).atexit = False
        self._waiter.register(self._nudged, select.EPOLLIN)

    def serve(self) -> None:
        """Until `read_one` raises."""
        while True:
            self._server.poll()
            self._read_all()
            self.nudge()

    def wait(self) -> None:
        """Returns once messages have been read, by either thread, or after a nudge."""
        for descriptor, _ in self._waiter.poll(-1, 2):
            if descriptor == self._nudged:
                os.read(descriptor, 1 << 16)
            else:
                self._read_all()

    def nudge(self) -> None:
        with suppress(BlockingIOError):  # the pipe is full of them
            os.write(self._nudge, b"\0")

    def _read_all(self) -> None:
        """The other thread was not told of these messages, so none may be left."""
        with self._reading:
            while self._readable.poll(0):
                self._read_one()
