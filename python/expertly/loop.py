"""The loop that runs an engine, in the caller's process or a rank's: commands in order, then a step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

Command = Callable[[], object]


class Loop(ABC):
    """The thread that serves it takes every step, so those need no lock."""

    def __init__(self) -> None:
        self.fault: str | None = None  # why the last step failed
        self.ended = False

    @property
    @abstractmethod
    def runnable(self) -> bool: ...

    @abstractmethod
    def take(self, wait: bool) -> Iterable[Command]:
        """The commands to carry out before the next step. Later ones must wait, or steps could starve."""

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def publish(self) -> None:
        """Hands on what the commands or the step have given."""

    def serve(self) -> None:
        while not self.ended:
            if self._run_commands():
                self.publish()
            if self.runnable and not self.ended:
                try:
                    self.step()
                    self.fault = None
                except BaseException as error:
                    self.fault = f"{type(error).__name__}: {error}"
                self.publish()

    def _run_commands(self) -> bool:
        """True if there were any. None outlives this call, since it may hold a bucket of weights."""
        command = None
        for command in self.take(wait=not self.runnable):
            command()
        return command is not None
