"""Ranks on a Ray cluster. Ray places them and watches them; their commands go over sockets of their own."""

from __future__ import annotations

import logging
import os
import secrets
import socket
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from expertly.errors import Error
from expertly.ranks import worker

Address = tuple[str, int]

_CPU_SHARE = 0.001  # ranks mostly wait for a GPU, or share their host's cores
_PLACEMENT_SECONDS = 60
_CONNECTION_SECONDS = 120


@dataclass(frozen=True)
class Seat:
    """A rank's place in a placement group that the caller has booked."""

    group: Any
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it


Seating = int | list[Seat]  # how many ranks to find room for, or where each is to sit


def count_ranks(seating: Seating) -> int:
    return len(seating) if isinstance(seating, list) else seating


def join_cluster() -> bool:
    """True if this process has joined a Ray, or RAY_ADDRESS names one. It never starts one."""
    if (imported := sys.modules.get("ray")) and imported.is_initialized():
        return True
    if (address := os.environ.get("RAY_ADDRESS") or "local") == "local":
        return False
    try:
        import ray
    except ImportError:
        raise Error(
            "RAY_ADDRESS is set, and ranks on a cluster need Ray: pip install 'expertly[ray]'"
        ) from None
    try:
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:  # it raises nothing narrower
        raise Error(f"cannot join the Ray at {address}: {error}") from None
    return True


def start(seating: Seating, device: str, variables: dict[str, str], cleanup: ExitStack) -> list[Connection]:
    """A connection to each rank. They run until `cleanup` closes, or this process ends."""
    import ray

    actors = _place(seating, int(device != "cpu"), variables, cleanup)
    key, connections = secrets.token_bytes(32), []
    try:
        addresses = ray.get([actor.listen.remote() for actor in actors], timeout=_CONNECTION_SECONDS)
        for rank, actor in enumerate(actors):
            ended = actor.run.remote(rank, len(actors), device, addresses[0], key).future()
            line = cleanup.enter_context(socket.create_connection(addresses[rank], _CONNECTION_SECONDS))
            cleanup.callback(_hang_up, line)
            ended.add_done_callback(partial(_hang_up, line))  # a lost machine closes no socket
            connections.append(_introduce(line.dup(), key))
    except (ray.exceptions.RayError, OSError, EOFError) as error:
        raise Error(f"cannot reach the ranks that Ray has placed: {error!r}") from None
    return connections


def _place(seating: Seating, gpus: int, variables: dict[str, str], cleanup: ExitStack) -> list[Any]:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup

    if isinstance(seating, list):
        # The caller has booked the GPUs, so Ray must neither give one nor hide it.
        variables = variables | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        needs = {"num_cpus": 0.0, "num_gpus": 0}
        places = [(InGroup(seat.group), {"CUDA_VISIBLE_DEVICES": seat.gpu or ""}) for seat in seating]
    else:
        if (free := int(ray.cluster_resources().get("GPU", 0))) < gpus * seating:
            raise Error(f"ranks is {seating}, and each needs a GPU of its own, but Ray has {free}")
        group = ray.util.placement_group([{"CPU": _CPU_SHARE} | ({"GPU": 1.0} if gpus else {})] * seating)
        cleanup.callback(_release, ray.util.remove_placement_group, group)
        if not group.wait(_PLACEMENT_SECONDS):
            raise Error(f"Ray found no room for {seating} ranks in {_PLACEMENT_SECONDS} seconds")
        needs = {"num_cpus": _CPU_SHARE, "num_gpus": gpus}
        places = [(InGroup(group, rank), {}) for rank in range(seating)]

    kind: Any = ray.remote(Rank)
    actors = []
    for strategy, own in places:
        placed = kind.options(
            **needs, scheduling_strategy=strategy, runtime_env={"env_vars": variables | own}
        )
        actors.append(placed.remote())
        cleanup.callback(_release, ray.kill, actors[-1])
    return actors


def _release(release: Any, thing: object) -> None:
    import ray

    if ray.is_initialized():  # or the call would start one
        with suppress(Exception):  # the Ray that had it may be gone
            release(thing)


class Rank:
    """The actor. It listens only until the driver, and for the first rank the others, have connected."""

    def listen(self) -> Address:
        import ray

        self._host = ray.util.get_node_ip_address().strip("[]")
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        self._listener = socket.create_server((self._host, 0), family=family)
        self._listener.settimeout(_CONNECTION_SECONDS)
        return self._host, self._listener.getsockname()[1]

    def run(self, rank: int, size: int, device: str, first: Address, key: bytes) -> None:
        with self._listener:
            driver = self._accept(key)
            if rank == 0:
                peers = [self._accept(key) for _ in range(size - 1)]
            else:
                peers = [_introduce(socket.create_connection(first, _CONNECTION_SECONDS), key)]
        worker.run(driver, peers, rank, size, own_gpu() if device == "cuda" else device, self._host)

    def _accept(self, key: bytes) -> Connection:
        while True:
            connection = _connection(self._listener.accept()[0])
            with suppress(AuthenticationError, EOFError, OSError):  # a stranger, whose pickles are not read
                deliver_challenge(connection, key)
                answer_challenge(connection, key)
                return connection


def own_gpu() -> str:
    """The GPU that Ray gave this actor. Ray may have been told to leave the others visible."""
    import ray

    given = ray.get_runtime_context().get_accelerator_ids().get("GPU")
    if not given:  # a seated rank, which sees only its own
        return "cuda:0"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"cuda:{visible.split(',').index(given[0]) if visible else given[0]}"


def _introduce(line: socket.socket, key: bytes) -> Connection:
    connection = _connection(line)
    answer_challenge(connection, key)
    deliver_challenge(connection, key)
    return connection


def _connection(line: socket.socket) -> Connection:
    line.setblocking(True)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(line.detach())


def _hang_up(line: socket.socket, *_: object) -> None:
    with suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)
