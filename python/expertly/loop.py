"""The loop that runs an engine, in the caller's process or a rank's: commands in order, then a step."""

from __future__ import annotations

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

Command = Callable[[], object]


class Loop(ABC):
    """A thread may `serve` it, and carry out what others `post`. A caller that must wait anyway needs no such
    thread: it makes its calls under `lock`, and takes the steps that it needs with `run_until`.
    """

    def __init__(self) -> None:
        self.lock = threading.Condition()  # whoever holds it is between steps
        self.fault: str | None = None  # why the last step that was served failed
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()

    @property
    @abstractmethod
    def runnable(self) -> bool: ...

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def publish(self) -> None:
        """Hands on what the commands or the step have given."""

    def post(self, command: Command) -> None:
        """It never waits, so an event loop or the garbage collector may call it."""
        self._commands.put(command)

    def take(self, wait: bool) -> list[Command]:
        """The commands to carry out before the next step. Later ones must wait, or steps could starve."""
        return [self._commands.get() for _ in range(max(self._commands.qsize(), wait))]

    def serve(self, wanted: Callable[[], bool] = lambda: True) -> None:
        while wanted():
            if commands := self.take(wait=not self.runnable):
                commands.reverse()
                while commands:  # none may outlive its turn, since it may hold a bucket of weights
                    commands.pop()()
                self.publish()
            if self.runnable:
                try:
                    self.step()
                    self.fault = None
                except Exception as error:
                    self.fault = f"{type(error).__name__}: {error}"
                self.publish()

    def run_until(self, done: Callable[[], object]) -> None:
        """While the engine cannot run, this lets go of the lock until it is notified."""
        with self.lock:
            while not done():
                if self.runnable:
                    self.step()
                else:
                    self.lock.wait()


class Courier(threading.Thread):
    """A thread that a step may be waiting for, and that therefore must never wait for a loop's lock."""
