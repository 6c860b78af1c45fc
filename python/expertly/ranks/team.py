"""The driver's end of the ranks: it numbers and sends commands, and takes in replies and reports."""

from __future__ import annotations

import itertools
import os
import pickle
import queue
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing import connection
from typing import Any

import numpy as np

from expertly import _core
from expertly.errors import DeviceError, Error
from expertly.ranks import children, cluster, wire
from expertly.ranks.wire import Pickled, RemoteCall, RemoteRef

Watcher = Callable[[int, int], None]  # of the bytes that are done, and their total

_START_SECONDS = 300
_GRACE_SECONDS = 10  # for the other ranks to fail as one has; after that they are waiting for it in vain
_BLAME_SECONDS = 0.25  # a rank that fails may only have lost a peer, whose death is the better reason


@dataclass(eq=False)
class _Awaited:
    """A command that every rank replies to."""

    pickled: Pickled
    alone: bool  # each rank carries it out without the others, so it may fail on some only
    values: dict[int, Any] = field(default_factory=dict)  # by rank
    over: threading.Event = field(default_factory=threading.Event)
    news: queue.SimpleQueue[tuple[int, wire.Advance] | None] = field(default_factory=queue.SimpleQueue)

    def end(self) -> None:
        self.over.set()
        self.news.put(None)


class RankGroup:
    """Gives every rank the same commands. If one dies or falls out of step, all are stopped.

    No caller's thread writes to a socket, so Ctrl-C cannot give a command to only some ranks.
    """

    def __init__(self, seating: cluster.Seating, device: str) -> None:
        self.size = cluster.count_ranks(seating)
        self.failure: str | None = None
        self.state: dict[str, Any] = {}  # of the model, after the last reply
        self.commands = 0  # that have been sent
        self._pid = os.getpid()
        self._keys = itertools.count()
        self._cleanup = ExitStack()
        self._stopping = threading.Lock()
        self._outbox: deque[RemoteCall | _Awaited | None] = deque()  # None ends a command
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._unflushed = False
        self._awaited: set[_Awaited] = set()
        self._numbered: dict[int, _Awaited] = {}

        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, _core.thread_count() // self.size))
        variables = {"OMP_NUM_THREADS": threads}
        try:
            if cluster.join_cluster():
                ranks = cluster.start(seating, device, variables, self._cleanup)
            else:
                ranks = children.start(self.size, device, variables, self._cleanup)
            self._share_memory = _introduce(ranks)
            self.line = _core.Line(ranks[0].fileno())
            self._cleanup.callback(self.line.nudge)
            threading.Thread(target=self._write, args=[ranks], name="expertly-commands", daemon=True).start()
            for rank, own in enumerate(ranks):
                arguments = rank, own.recv_bytes if rank else self.line.receive
                threading.Thread(
                    target=self._read, args=arguments, name=f"expertly-rank-{rank}", daemon=True
                ).start()
        except BaseException:
            self.stop("they did not start")
            raise

    def new_key(self) -> RemoteRef:
        return RemoteRef(next(self._keys))

    def post(self, call: RemoteCall) -> None:
        """It goes with the next flush or call, and must not fail. The garbage collector may call this."""
        self._outbox.append(call)
        self._unflushed = True

    def flush(self) -> None:
        if self._unflushed:
            self._unflushed = False
            self._outbox.append(None)
            self._bell.put(None)

    def call(self, call: RemoteCall, progress: Watcher | None = None) -> Any:
        """The first rank's result."""
        return self._ask(wire.Command([call], True, 1), False, progress)[0]

    def call_each(self, call: RemoteCall, alone: bool = False) -> list[Any]:
        """Each rank's result. Calls that a rank carries out `alone` may fail on some and not on others."""
        return self._ask(wire.Command([call], True, self.size), alone, None)

    @property
    def awaits_reply(self) -> bool:
        return bool(self._awaited)

    def report(self, wait: bool, relay: _core.EventReader | None = None) -> _core.Report:
        """Of all the steps since the last call. With `wait`, `Line.wait` comes first."""
        self.require_running()
        if wait:
            self.line.wait(relay)
        if self.failure:
            raise DeviceError(self.failure)
        return self.line.take_report()

    def require_running(self) -> None:
        if os.getpid() != self._pid:
            raise Error("the ranks belong to the process that started them, and this one is a fork of it")
        if self.failure:
            raise DeviceError(self.failure)

    def on_stop(self, method: Callable[[], None]) -> None:
        """It does not keep the method's owner, whose collection is what stops the ranks."""
        weak = weakref.WeakMethod(method)
        self._cleanup.callback(lambda: (alive := weak()) and alive())

    def stop(self, reason: str) -> Error:
        if os.getpid() == self._pid and self._stopping.acquire(blocking=False):
            self.failure = f"{reason}; all the ranks were stopped, and the model must be loaded again"
            self._cleanup.close()
            self._bell.put(None)
            for awaited in self._awaited.copy():
                awaited.end()
        return DeviceError(self.failure or reason)

    def _ask(self, command: wire.Command, alone: bool, progress: Watcher | None) -> list[Any]:
        self.require_running()
        try:
            awaited = _Awaited(Pickled(command, self._share_memory), alone)
        except (pickle.PicklingError, AttributeError, TypeError, OSError) as error:
            raise Error(f"cannot send the call to the ranks: {error}") from None
        try:
            self._awaited.add(awaited)
        finally:
            self._outbox.append(awaited)
            self._bell.put(None)
        self.require_running()

        advances: dict[int, wire.Advance] = {}
        while news := awaited.news.get():
            advances.update([news])
            if progress and len(advances) == self.size:
                parts = advances.values()
                progress(sum(part.done for part in parts), sum(part.total for part in parts))
        if len(awaited.values) < self.size:
            raise DeviceError(self.failure)
        values = [awaited.values[rank] for rank in range(self.size)]
        errors = [(rank, value) for rank, value in enumerate(values) if isinstance(value, Error)]
        for rank, first in errors:
            raise first if alone or len(errors) == self.size else self.stop(f"rank {rank} failed: {first}")
        return values

    # The rest runs on the threads that use the sockets.

    def _write(self, ranks: list[connection.Connection]) -> None:
        posted: list[RemoteCall] = []
        try:
            while not self.failure:
                self._bell.get()
                while self._outbox:
                    self._pass_on(self._outbox.popleft(), posted, ranks)
        except Exception as error:
            time.sleep(_BLAME_SECONDS)
            self.stop(f"a command could not be sent: {error!r}")

    def _pass_on(
        self, item: RemoteCall | _Awaited | None, posted: list[RemoteCall], ranks: list[connection.Connection]
    ) -> None:
        if isinstance(item, RemoteCall):
            posted.append(item)
            return
        if posted:
            self._send(Pickled(wire.Command(posted)), ranks)
            posted.clear()
        if item:
            self._numbered[self.commands + 1] = item
            self._send(item.pickled, ranks)

    def _send(self, pickled: Pickled, ranks: list[connection.Connection]) -> None:
        self.commands += 1
        for rank in ranks:  # the first one first, since the others read only what it has announced
            rank.send_bytes(pickled.data)

    def _read(self, rank: int, receive: Callable[[], bytes]) -> None:
        try:
            while True:
                self._take_in(rank, pickle.loads(receive()))
        except (EOFError, OSError):
            self.stop(f"rank {rank} died")
        except Exception as error:
            self.stop(f"rank {rank}'s message could not be read: {error!r}")

    def _take_in(self, rank: int, message: wire.Reply | wire.Advance | wire.Failure) -> None:
        if isinstance(message, wire.Reply):
            self._note(rank, message)
        elif isinstance(message, wire.Advance):
            self._numbered[message.number].news.put((rank, message))
        else:
            time.sleep(_BLAME_SECONDS)
            self.stop(f"rank {rank} failed: {message.reason}")

    def _note(self, rank: int, reply: wire.Reply) -> None:
        self.state.update(reply.state)
        awaited = self._numbered[reply.number]
        awaited.values[rank] = reply.value
        if len(awaited.values) == self.size:
            self._numbered.pop(reply.number, None)
            self._awaited.discard(awaited)
            awaited.end()
        if isinstance(reply.value, Error) and not awaited.alone:
            over = awaited.over.wait(_GRACE_SECONDS)
            if not (over and all(isinstance(value, Error) for value in list(awaited.values.values()))):
                self.stop(f"rank {rank} failed: {reply.value}")


def _introduce(ranks: list[connection.Connection]) -> bool:
    """Acts as the ranks' store while they connect. True if they can all map this process's memory."""
    token = secrets.token_bytes(16)
    probe = Pickled((token, np.frombuffer(token, np.uint8)), shared=True)
    for own in ranks:
        with suppress(OSError):  # reading will tell
            own.send_bytes(probe.data)

    values: dict[str, bytes] = {}
    wanted: dict[connection.Connection, str] = {}
    joining, share_memory = list(ranks), True
    deadline = time.monotonic() + _START_SECONDS
    while joining:
        if not (ready := connection.wait(joining, deadline - time.monotonic())):
            raise Error(f"rank {ranks.index(joining[0])} did not join the others in {_START_SECONDS} seconds")
        for own in [each for each in joining if each in ready]:
            try:
                message = own.recv()
            except (EOFError, OSError):
                raise DeviceError(f"rank {ranks.index(own)} died as it started") from None
            if isinstance(message, wire.Failure):
                raise Error(f"rank {ranks.index(own)} did not start: {message.reason}")
            kind, key, value = message
            if kind == "set":
                values[key] = value
            elif kind == "get":
                wanted[own] = key
            else:
                joining.remove(own)
                share_memory &= value
        for own in [each for each, key in wanted.items() if key in values]:
            with suppress(OSError):
                own.send_bytes(values[wanted.pop(own)])
    return share_memory
