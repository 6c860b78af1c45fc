"""A Ray actor for each rank, kept in step."""

from __future__ import annotations

import itertools
import os
import secrets
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from expertly import _core
from expertly.errors import DeviceError, Error
from expertly.ranks import worker
from expertly.ranks.cluster import Seating, count_ranks
from expertly.ranks.wire import Bucket, RemoteRef
from expertly.ranks.worker import RemoteCall

Value = TypeVar("Value")

_CPU_SHARE = 0.001  # ranks mostly wait for a GPU, or share their host's cores
_PLACEMENT_SECONDS = 60
_GRACE_SECONDS = 10  # for the other ranks to fail as one has; after that they are waiting for it in vain


class RankGroup:
    """Gives every rank the same calls. If one dies or falls out of step, all are stopped."""

    def __init__(self, seating: Seating, device: str) -> None:
        self.size = size = count_ranks(seating)
        self.failure: str | None = None
        self._pid = os.getpid()
        self._keys = itertools.count()
        self._dropped: deque[int] = deque()
        self._thread = ThreadPoolExecutor(1, "expertly-ranks")

        gpus = int(device != "cpu")
        place = None if isinstance(seating, list) else _book(size, gpus)
        self._actors: list[Any] = []
        self._stop = weakref.finalize(self, _stop, self._actors, place, self._pid)
        self._stop.atexit = False  # by then Ray has done it
        if place is not None and not place.wait(_PLACEMENT_SECONDS):
            self._stop()
            raise Error(f"Ray found no room for {size} ranks in {_PLACEMENT_SECONDS} seconds")

        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, _core.thread_count() // size))
        actor: Any = ray.remote(worker.Worker)
        for rank in range(size):
            variables = {"OMP_NUM_THREADS": threads}
            if isinstance(seating, list):
                # The caller has booked the GPU, so Ray must neither give one nor hide it.
                variables["CUDA_VISIBLE_DEVICES"] = seating[rank].gpu or ""
                variables["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
                strategy, needs = PlacementGroupSchedulingStrategy(seating[rank].group), (0.0, 0)
            else:
                assert place is not None
                strategy, needs = PlacementGroupSchedulingStrategy(place, rank), (_CPU_SHARE, gpus)
            placed = actor.options(
                num_cpus=needs[0],
                num_gpus=needs[1],
                scheduling_strategy=strategy,
                runtime_env={"env_vars": variables},
            )
            self._actors.append(placed.remote())

        self.collective, group = self.new_key(), secrets.token_hex(8)
        try:
            self.run_each(
                lambda rank: RemoteCall(worker.join, (group, rank, size, device), self.collective.key)
            )
        except BaseException:
            self._stop()  # or the traceback would keep their GPUs booked
            raise

    def new_key(self) -> RemoteRef:
        return RemoteRef(next(self._keys))

    def drop(self, held: RemoteRef) -> None:
        """With the next call. This never waits, so the garbage collector may call it."""
        self._dropped.append(held.key)

    def stop(self, reason: str) -> Error:
        self.failure = (
            self.failure or f"{reason}; all the ranks were stopped, and the model must be loaded again"
        )
        self._stop()
        return DeviceError(self.failure)

    def in_turn(self, work: Callable[[], Value]) -> Future[Value]:
        """On the team's own thread, where Ctrl-C cannot leave some ranks with a call and others without."""
        if os.getpid() != self._pid:
            raise Error("the ranks belong to the process that started them, and this one is a fork of it")
        return self._thread.submit(work)

    def run_each(self, call: Callable[[int], RemoteCall], alone: bool = False) -> list[Any]:
        """Each rank's result. Calls that a rank carries out `alone` may fail on some and not on others."""
        calls = [[call(rank)] for rank in range(self.size)]
        return [results[0] for results in self.in_turn(lambda: self._send(calls, self.size, alone)).result()]

    def run(self, calls: list[RemoteCall]) -> list[Any]:
        """The first rank's results. Only for work in_turn."""
        bulky = any(isinstance(arg, Bucket) for call in calls for arg in call.args)
        shared = ray.put(calls) if bulky and not self.failure else calls
        return self._send([shared] * self.size, 1, False)[0]

    def _send(self, calls: list[Any], wanted: int, alone: bool) -> list[list[Any]]:
        if self.failure:
            raise DeviceError(self.failure)
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        try:
            futures = [
                actor.run.remote(dropped, calls[rank], rank < wanted)
                for rank, actor in enumerate(self._actors)
            ]
            replies = self._collect(futures, alone)
        except Error:
            raise
        except Exception as error:
            raise self.stop(f"Ray failed: {error}") from None
        errors = {rank: reply for rank, reply in sorted(replies.items()) if isinstance(reply, Error)}
        for rank, first in errors.items():
            raise first if alone or len(errors) == self.size else self.stop(f"rank {rank} failed: {first}")
        return [replies[rank] for rank in range(self.size)]

    def _collect(self, futures: list[Any], alone: bool) -> dict[int, Any]:
        replies: dict[int, Any] = {}
        pending, deadline = futures, float("inf")
        while pending and time.monotonic() < deadline:
            done, pending = ray.wait(pending, num_returns=len(pending), timeout=0.25)
            for future in done:
                rank = futures.index(future)
                try:
                    replies[rank] = ray.get(future)
                except ray.exceptions.RayTaskError as error:
                    raise self.stop(f"rank {rank} failed: {error.cause!r}") from error
                except ray.exceptions.RayError as error:
                    raise self.stop(f"rank {rank} died") from error
                if isinstance(replies[rank], Error) and not alone:
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return replies


def _book(size: int, gpus: int) -> PlacementGroup:
    if (free := int(ray.cluster_resources().get("GPU", 0))) < gpus * size:
        raise Error(f"ranks is {size}, and each needs a GPU of its own, but Ray has {free}")
    place: PlacementGroup = ray.util.placement_group(
        [{"CPU": _CPU_SHARE} | ({"GPU": 1.0} if gpus else {})] * size
    )
    return place


def _stop(actors: list[Any], place: PlacementGroup | None, owner: int) -> None:
    if os.getpid() == owner and ray.is_initialized():
        with suppress(Exception):  # the Ray that ran them may be gone
            for actor in actors:
                ray.kill(actor)
            if place is not None:
                ray.util.remove_placement_group(place)
