"""Stand-ins for the core's objects, which pass each call on to every rank."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from expertly import _core
from expertly.arguments import whole
from expertly.errors import Error
from expertly.ranks import worker
from expertly.ranks.cluster import Seat, Seating, count_ranks, require_ray
from expertly.ranks.wire import Bucket, TensorBytes, fields
from expertly.ranks.worker import RankInfo, RemoteCall

if TYPE_CHECKING:
    from expertly.ranks.team import RankGroup


def ranks_to_start(
    ranks: Seating | _core.Collective, options: _core.LlmOptions | _core.MoeOptions
) -> Seating:
    """0 if the model is to live in this process. A collective goes into the options."""
    if isinstance(ranks, _core.Collective):
        options.collective = ranks
        options.device = ranks.device if options.device == "auto" else options.device
        return 0
    if isinstance(ranks, list) and ranks and all(isinstance(seat, Seat) for seat in ranks):
        return ranks if len(ranks) > 1 else 0
    if (size := whole("ranks", ranks)) < 1:
        raise Error(f"ranks is {size}, and must be at least 1")
    return size if size > 1 else 0


def kind_of_device(seating: Seating, options: _core.LlmOptions | _core.MoeOptions) -> str:
    """Where the ranks run: "cpu" or "cuda". This process needs no GPU of its own."""
    device = options.device
    if device.startswith("cuda:"):
        raise Error(
            f"device is {device!r}, but Ray chooses the GPUs of {count_ranks(seating)} ranks: use 'cuda'"
        )
    if device == "auto" and options.backend == "cpu":
        return "cpu"
    return "cuda" if device == "cuda" or _core.resolve_device(device) != "cpu" else "cpu"


def start_team(seating: Seating, device: str) -> RankGroup:
    require_ray()
    from expertly.ranks.team import RankGroup

    return RankGroup(seating, device)


class Remote:
    """An object that every rank holds, until this one is collected."""

    def __init__(self, team: RankGroup) -> None:
        self.team, self.held = team, team.new_key()
        weakref.finalize(self, team.drop, self.held)


class RemoteOwner(Remote):
    """A model or a layer, with ranks of its own. Its properties are the first rank's, as of the last call."""

    weight_version: int

    def __init__(self, seating: Seating, maker: str, *args: Any) -> None:
        device = kind_of_device(seating, args[-1])
        if device == "cpu" and isinstance(args[-1], _core.LlmOptions) and 0 < args[-1].memory_fraction <= 1:
            args[-1].memory_fraction /= count_ranks(seating)  # they share one host's memory
        super().__init__(team := start_team(seating, device))
        self._deferred: deque[RemoteCall] = deque()
        try:
            team.run_each(lambda _: RemoteCall(worker.build, (maker, team.collective, *args), self.held.key))
            vars(self).update(team.run_each(lambda _: RemoteCall(fields, [self.held]))[0])
            self.ranks: list[RankInfo] = team.run_each(lambda _: RemoteCall(worker.describe, [self.held]))
        except BaseException:
            team.stop("loading failed")
            raise

    def begin(self, call: RemoteCall) -> Future[Any]:
        def work() -> Any:
            deferred = [self._deferred.popleft() for _ in range(len(self._deferred))]
            report = RemoteCall(_state, [self.held])
            try:
                *_, result, state = self.team.run([*deferred, call, report])
            except Error:
                with suppress(Error):  # a call that fails may change the state too
                    vars(self).update(self.team.run([report])[0])
                raise
            vars(self).update(state)
            return result

        return self.team.in_turn(work)

    def call(self, method: str, *args: Any) -> Any:
        return self.begin(RemoteCall(method, (self.held, *args))).result()

    def refit(self, partial: bool) -> RemoteRefit:
        refit = RemoteRefit(self)
        self.begin(RemoteCall("refit", (self.held, partial), refit.held.key)).result()
        return refit

    def checksums(self) -> dict[str, int]:
        """A tensor that is not cut has the sum that it has on one rank."""
        parts: dict[str, set[int]] = {}
        for own in self.team.run_each(lambda _: RemoteCall("checksums", [self.held])):
            for name, checksum in own.items():
                parts.setdefault(name, set()).add(checksum)
        return {name: sum(parts[name]) % 2**64 for name in sorted(parts)}


def _state(native: _core.LLM | _core.Moe) -> dict[str, Any]:
    state = {"weight_version": native.weight_version}
    if isinstance(native, _core.Moe):
        return state | {"failure": native.failure}
    return state | {"paused": native.paused, "_stats": native.stats()}


def _bucket(tensors: list[_core.NamedTensor]) -> Bucket:
    return Bucket(TensorBytes.of(each.name, each.tensor) for each in tensors)


class RemoteRefit(Remote):
    def __init__(self, owner: RemoteOwner) -> None:
        super().__init__(owner.team)
        self._owner = owner

    def load(self, tensors: list[_core.NamedTensor]) -> None:
        self._owner.begin(RemoteCall("load", (self.held, _bucket(tensors)))).result()

    def commit(self) -> None:
        self._owner.begin(RemoteCall("commit", [self.held])).result()

    def abandon(self, reason: str) -> None:
        with suppress(Error):  # the ranks are gone
            self._owner.begin(RemoteCall("abandon", (self.held, reason))).result()


class RemoteLLM(RemoteOwner):
    _stats: Any

    def __init__(self, seating: Seating, folder: Path, options: _core.LlmOptions) -> None:
        super().__init__(seating, "LLM", Path(folder).absolute(), options)
        self._unfinished: set[int] = set()
        self.call("stats")

    def __getattr__(self, method: str) -> Callable[..., Any]:
        getattr(_core.LLM, method)
        return lambda *args: _writable(self.call(method, *args))

    def submit(self, prompt: list[int], params: _core.SamplingParams) -> int:
        submission = self.begin(RemoteCall("submit", (self.held, prompt, params)))
        try:
            self._unfinished.add(request := submission.result())
        except KeyboardInterrupt:
            with suppress(Error):
                self._deferred.append(RemoteCall("cancel", (self.held, submission.result())))
            raise
        return int(request)

    def step(self) -> list[_core.Generated]:
        return self._note(self.call("step"))

    def pause(self, mode: _core.Pause) -> list[_core.Generated]:
        return self._note(self.call("pause", mode))

    def cancel(self, request: int) -> None:
        """With the next call: the garbage collector may come here in the middle of another."""
        if request in self._unfinished:
            self._unfinished.discard(request)
            self._deferred.append(RemoteCall("cancel", (self.held, request)))

    def stats(self) -> Any:
        if self._deferred:
            with suppress(Error):
                self.call("stats")
        if self.team.failure:
            self._stats.running = self._stats.waiting = 0
        return self._stats

    def refit_from(self, folder: Path, partial: bool, _progress: object) -> None:
        self.call("refit_from", Path(folder).absolute(), partial, _unwatched)

    def check_bucket(self, tensors: list[_core.NamedTensor]) -> None:
        self.call("check_bucket", _bucket(tensors))

    def _note(self, events: list[_core.Generated]) -> list[_core.Generated]:
        self._unfinished -= {event.request for event in events if event.finish != _core.Finish.running}
        return events


def _unwatched(done: int, total: int) -> None:
    pass


def _writable(result: Any) -> Any:
    """Ray's arrays are not."""
    if isinstance(result, tuple):
        return tuple(map(_writable, result))
    return result.copy() if isinstance(result, np.ndarray) else result


class RemoteMoe(RemoteOwner):
    @property
    def experts_by_token(self) -> Any:
        """Too large to come with the state after each call."""
        return self.begin(RemoteCall(getattr, (self.held, "experts_by_token"))).result()

    def scratch_bytes(self, tokens: int) -> int:
        return int(self.call("scratch_bytes", tokens))

    def load_weights(self, tensors: list[_core.NamedTensor], partial: bool) -> None:
        self.call("load_weights", _bucket(tensors), partial)

    def run(self, method: str, inputs: list[_core.NamedTensor], outputs: list[_core.NamedTensor]) -> None:
        sent = list(_bucket(inputs)), list(_bucket(outputs))
        results = self.begin(RemoteCall(worker.run_layer, (self.held, method, *sent))).result()
        for result, output in zip(results, outputs, strict=True):
            result.copy_to(output.tensor.address, output.tensor.device)
