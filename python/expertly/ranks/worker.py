"""What runs in a rank's process."""

from __future__ import annotations

import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from expertly import _core, loop
from expertly.errors import DeviceError, Error
from expertly.ranks import wire
from expertly.ranks.connect import connect_ranks
from expertly.ranks.wire import Bucket, RemoteCall, RemoteRef, TensorBytes

_PROGRESS_SECONDS = 0.05
_STATS_SECONDS = 0.5  # between reports that have nothing else


@dataclass(frozen=True)
class RankInfo:
    """Where a rank runs, and the bytes of its share of the weights."""

    host: str
    pid: int
    weight_bytes: int


def run(driver: Connection, peers: list[Connection], rank: int, size: int, device: str, host: str) -> None:
    """A rank's whole life. The first rank's peers are the others, and theirs is the first."""
    with suppress(EOFError, OSError):
        try:
            Worker(driver, peers, _join(driver, rank, size, device, host)).serve()
        except Exception as error:
            driver.send(wire.Failure(str(error) if isinstance(error, Error) else repr(error)))
        while True:  # until the driver stops us, so that it sees which rank was lost first
            driver.recv_bytes()


def _join(driver: Connection, rank: int, size: int, device: str, host: str) -> _core.Collective:
    """The driver is the store through which the ranks find each other."""

    class Store:
        def set(self, key: str, value: bytes) -> None:
            driver.send(("set", key, value))

        def get(self, key: str) -> bytes:
            driver.send(("get", key, None))
            return driver.recv_bytes()

    probe, shares_memory = driver.recv_bytes(), False
    with suppress(OSError, ValueError):
        sent, found = wire.unwrap(probe)
        shares_memory = sent == found.tobytes()
    collective = connect_ranks(rank, size, Store(), device, host)
    driver.send(("joined", "", shares_memory))
    return collective


class Worker(loop.Loop):
    """It steps for as long as the engine has work, with no word from the driver.

    Before each step the first rank tells the others how many commands it has, and they take as many.
    """

    def __init__(self, driver: Connection, peers: list[Connection], collective: _core.Collective) -> None:
        super().__init__()
        self._driver, self._peers, self._rank = driver, peers, collective.rank
        self._arrivals = select.poll()
        self._arrivals.register(driver, select.POLLIN)
        self._held: dict[int, Any] = {wire.COLLECTIVE.key: collective, wire.PROGRESS.key: self._advance}
        self._model: Any = None
        self._number = 0  # of the last command that was begun
        self._may_step = False
        self._report: _core.Report | None = None
        self._advanced = self._reported = 0.0

    @property
    def runnable(self) -> bool:
        return self._may_step

    def take(self, wait: bool) -> Iterator[loop.Command]:
        if self._rank == 0:
            messages = [self._driver.recv_bytes()] if wait else []
            while self._arrivals.poll(0):
                messages.append(self._driver.recv_bytes())
            last = (self._number + len(messages)).to_bytes(8, "little")
            for peer in self._peers:
                peer.send_bytes(last)
        else:
            count = int.from_bytes(self._peers[0].recv_bytes(), "little") - self._number
            messages = [self._driver.recv_bytes() for _ in range(count)]
        while messages:
            yield partial(self._obey, messages.pop(0))

    def step(self) -> None:
        report = self._model.step()
        self._may_step = not self._model.stalled
        self._report = report if self._may_step and self._rank == 0 else None

    def publish(self) -> None:
        if self.fault:
            raise DeviceError(self.fault)
        report, self._report = self._report, None
        if report and not (report.all_held and time.monotonic() - self._reported < _STATS_SECONDS):
            self._reported = time.monotonic()
            self._send(report)

    def _obey(self, message: bytes) -> None:
        self._number += 1
        command: wire.Command = wire.unwrap(message)
        try:
            *_, value = map(self._carry_out, command.calls)
            value = value if self._rank < command.results else None
        except Error as error:
            if not command.replying:
                raise
            value = (DeviceError if isinstance(error, DeviceError) else Error)(str(error))
        if command.replying:
            if self._rank == 0 and isinstance(self._model, _core.LLM):
                self._send(_core.Report(self._model.stats()))  # which the command may have changed
            self._send(wire.Reply(self._number, value, _state(self._model) if self._rank == 0 else {}))
        self._may_step = isinstance(self._model, _core.LLM)

    def _carry_out(self, call: RemoteCall) -> Any:
        if call.function == "drop":
            self._held.pop(call.args[0].key, None)
            return None
        args = [self._unpacked(arg) for arg in call.args]
        function = getattr(args.pop(0), call.function) if isinstance(call.function, str) else call.function
        if call.key is None:
            return function(*args)
        self._held[call.key] = made = function(*args)
        if isinstance(made, _core.LLM | _core.Moe):
            self._model = made
        return None

    def _unpacked(self, arg: Any) -> Any:
        if isinstance(arg, Bucket):
            return [_core.NamedTensor(each.name, each.view()) for each in arg]
        return self._held[arg.key] if isinstance(arg, RemoteRef) else arg

    def _advance(self, done: int, total: int) -> None:
        if done in (0, total) or time.monotonic() - self._advanced > _PROGRESS_SECONDS:
            self._advanced = time.monotonic()
            self._send(wire.Advance(self._number, done, total))

    def _send(self, message: wire.Message) -> None:
        self._driver.send_bytes(wire.encode(message))


def _state(model: _core.LLM | _core.Moe | None) -> dict[str, Any]:
    """What the driver answers without asking. Only a command changes it."""
    if model is None:
        return {}
    state: dict[str, Any] = {"weight_version": model.weight_version}
    if isinstance(model, _core.Moe):
        return state | {"failure": model.failure}
    state |= {"paused": model.paused, "refusal": None}
    try:
        model.check_resume()
    except Error as error:
        state["refusal"] = None if model.paused else str(error)
    return state


def time_collective(collective: _core.Collective, size: int, repeats: int) -> tuple[float, float]:
    return _core.time_collective(collective, size, repeats)


def free_memory(collective: _core.Collective) -> int:
    return _core.free_memory(collective.device)


def build(maker: str, collective: _core.Collective, progress: Callable[[int, int], None], *args: Any) -> Any:
    """One of the core's models or layers. The last argument is its options."""
    args[-1].collective, args[-1].device = collective, collective.device
    if isinstance(args[-1], _core.LlmOptions):
        args[-1].progress = progress
    return getattr(_core, maker)(*args)


def describe(native: _core.LLM | _core.Moe) -> RankInfo:
    size = native.weight_bytes if isinstance(native, _core.Moe) else native.info.weight_bytes
    return RankInfo(socket.gethostname(), os.getpid(), size)


def run_layer(
    moe: _core.Moe, method: str, inputs: list[TensorBytes], outputs: list[TensorBytes]
) -> list[TensorBytes]:
    tensors, device = inputs + outputs, moe.device
    scratch = _core.Memory(device, moe.scratch_bytes(inputs[0].shape[0]))
    blocks = [_core.Memory(device, each.data.size) for each in tensors]
    for each, block in zip(inputs, blocks, strict=False):
        each.copy_to(block.address, device)
    views = [each.view(block.address, device) for each, block in zip(tensors, blocks, strict=True)]
    getattr(moe, method)(*views, _core.Workspace(scratch.address, scratch.size, 0))
    results = [
        each.refilled(block.address, device)
        for each, block in zip(outputs, blocks[len(inputs) :], strict=True)
    ]
    if moe.failure:
        raise DeviceError(moe.failure)
    return results
