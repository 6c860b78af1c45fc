"""Stand-ins for the core's objects, which pass each call on to every rank."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expertly import _core
from expertly.arguments import whole
from expertly.errors import Error
from expertly.ranks import worker
from expertly.ranks.cluster import Seat, Seating, count_ranks
from expertly.ranks.team import RankGroup, Watcher
from expertly.ranks.wire import COLLECTIVE, PROGRESS, Bucket, RemoteCall, TensorBytes, fields
from expertly.ranks.worker import RankInfo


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
            f"device is {device!r}, but {count_ranks(seating)} ranks each take their own GPU: use 'cuda'"
        )
    if device == "auto" and options.backend == "cpu":
        return "cpu"
    return "cuda" if device == "cuda" or _core.resolve_device(device) != "cpu" else "cpu"


class RemoteOwner:
    """A model or a layer, with ranks of its own. Its properties are the first rank's, as of the last call."""

    def __init__(self, seating: Seating, maker: str, *args: Any, progress: Watcher | None = None) -> None:
        device = kind_of_device(seating, args[-1])
        if device == "cpu" and isinstance(args[-1], _core.LlmOptions) and 0 < args[-1].memory_fraction <= 1:
            args[-1].memory_fraction /= count_ranks(seating)  # they share one host's memory
        self.team = team = RankGroup(seating, device)
        weakref.finalize(self, team.stop, "they were no longer needed")
        self.held = team.new_key()
        try:
            team.call(RemoteCall(worker.build, (maker, COLLECTIVE, PROGRESS, *args), self.held.key), progress)
            vars(self).update(team.call(RemoteCall(fields, [self.held])))
            self.ranks: list[RankInfo] = team.call_each(RemoteCall(worker.describe, [self.held]))
        except BaseException:
            team.stop("loading failed")  # or the traceback would keep their GPUs
            raise

    @property
    def weight_version(self) -> int:
        return int(self.team.state["weight_version"])

    def call(self, method: str, *args: Any) -> Any:
        return self.team.call(RemoteCall(method, (self.held, *args)))

    def refit(self, partial: bool) -> RemoteRefit:
        refit = RemoteRefit(self)
        self.team.call(RemoteCall("refit", (self.held, partial), refit.held.key))
        return refit

    def checksums(self) -> dict[str, int]:
        """A tensor that is not cut has the sum that it has on one rank."""
        parts: dict[str, set[int]] = {}
        for own in self.team.call_each(RemoteCall("checksums", [self.held])):
            for name, checksum in own.items():
                parts.setdefault(name, set()).add(checksum)
        return {name: sum(parts[name]) % 2**64 for name in sorted(parts)}


class Remote:
    """An object that every rank of an owner holds, until this one is collected."""

    def __init__(self, owner: RemoteOwner) -> None:
        self._owner = owner  # whose ranks must last as long
        self.team, self.held = owner.team, owner.team.new_key()
        weakref.finalize(self, self.team.post, RemoteCall("drop", [self.held]))


def _bucket(tensors: list[_core.NamedTensor]) -> Bucket:
    return Bucket(TensorBytes.of(each.name, each.tensor) for each in tensors)


class RemoteRefit(Remote):
    def load(self, tensors: list[_core.NamedTensor]) -> None:
        self.team.call(RemoteCall("load", (self.held, _bucket(tensors))))

    def commit(self) -> None:
        self.team.call(RemoteCall("commit", [self.held]))

    def abandon(self, reason: str) -> None:
        with suppress(Error):  # the ranks are gone
            self.team.call(RemoteCall("abandon", (self.held, reason)))


class RemoteLLM(RemoteOwner):
    """Its ranks step on their own, and `step` only takes what they have reported.

    Requests are checked here, so they, their masks and their cancellations need no reply. Those that come
    between two steps travel as one command.
    """

    info: _core.ModelInfo
    max_context: int

    def __init__(self, seating: Seating, folder: Path, options: _core.LlmOptions, progress: Watcher) -> None:
        super().__init__(seating, "LLM", Path(folder).absolute(), options, progress=progress)
        self._tickets = itertools.count()
        self._unfinished: set[int] = set()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        getattr(_core.LLM, method)
        return lambda *args: self.call(method, *args)

    @property
    def paused(self) -> bool:
        with suppress(Error):  # the ranks are gone
            self._catch_up()
        return bool(self.team.state["paused"])

    def submit(self, prompt: list[int], params: _core.SamplingParams, in_runs: bool) -> int:
        _core.check_request(prompt, params, self.info.vocab_size, self.info.end_tokens, self.max_context)
        self._catch_up()
        if refusal := self.team.state["refusal"]:
            raise Error(refusal)
        ticket = next(self._tickets)  # the ranks count alike
        self._unfinished.add(ticket)
        self._post("submit", prompt, params, in_runs)
        return ticket

    def allow_tokens(self, request: int, mask: NDArray[np.int32]) -> None:
        self._post("allow_tokens", request, mask.copy())

    def defer_masks(self, request: int, tokens: int) -> None:
        self._post("defer_masks", request, tokens)

    def cancel(self, request: int) -> None:
        if request in self._unfinished:
            self._unfinished.discard(request)
            self._post("cancel", request)
            if not self._unfinished:  # so no step will send it
                self.team.flush()

    def step(self, relay: _core.EventReader | None = None) -> _core.Report:
        """With `relay`, it lasts for as many steps as need nothing but that reader's shortcuts."""
        self.team.flush()
        wait = bool(self._unfinished) and not self.team.state["paused"]
        return self._noted(self.team.report(wait, relay))

    def pause(self, mode: _core.Pause) -> _core.Report:
        last = self.call("pause", mode)
        report = self.team.report(wait=False)
        report.extend(last)
        return self._noted(report)

    def stats(self) -> _core.EngineStats:
        return _core.with_unfinished(self.team.line.stats, len(self._unfinished))

    def refit_from(self, folder: Path, partial: bool, progress: Watcher) -> None:
        arguments = self.held, Path(folder).absolute(), partial, PROGRESS
        self.team.call(RemoteCall("refit_from", arguments), progress)

    def check_bucket(self, tensors: list[_core.NamedTensor]) -> None:
        self.call("check_bucket", _bucket(tensors))

    def _post(self, method: str, *args: Any) -> None:
        self.team.post(RemoteCall(method, (self.held, *args)))

    def _noted(self, report: _core.Report) -> _core.Report:
        self._unfinished.difference_update(report.ended)
        return report

    def _catch_up(self) -> None:
        """A call that was interrupted may yet change the state, and so may dropping an open refit."""
        self.team.require_running()
        if self.team.awaits_reply or self.team.state["refusal"]:
            self.team.call(RemoteCall(getattr, (self.held, "paused")))


class RemoteMoe(RemoteOwner):
    @property
    def failure(self) -> str:
        return str(self.team.state["failure"])

    @property
    def experts_by_token(self) -> Any:
        """Too large to come with the state after each call."""
        return self.team.call(RemoteCall(getattr, (self.held, "experts_by_token")))

    def scratch_bytes(self, tokens: int) -> int:
        return int(self.call("scratch_bytes", tokens))

    def load_weights(self, tensors: list[_core.NamedTensor], partial: bool) -> None:
        self.call("load_weights", _bucket(tensors), partial)

    def run(self, method: str, inputs: list[_core.NamedTensor], outputs: list[_core.NamedTensor]) -> None:
        sent = list(_bucket(inputs)), list(_bucket(outputs))
        results = self.team.call(RemoteCall(worker.run_layer, (self.held, method, *sent)))
        for result, output in zip(results, outputs, strict=True):
            result.copy_to(output.tensor.address, output.tensor.device)
