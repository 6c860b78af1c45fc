"""The Ray that the ranks run on."""

from __future__ import annotations

import logging
import os
import time
from dataclasses import dataclass
from typing import Any

from expertly.errors import Error

_LOCAL_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, what keeps Ray on loopback on Linux too
}


@dataclass(frozen=True)
class Seat:
    """A rank's place in a placement group that the caller has booked."""

    group: Any
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it


Seating = int | list[Seat]  # how many ranks to find room for, or where each is to sit


def count_ranks(seating: Seating) -> int:
    return len(seating) if isinstance(seating, list) else seating


def require_ray() -> None:
    """Uses the Ray that this process has joined, or that RAY_ADDRESS names, or else starts a private one."""
    try:
        import ray
    except ImportError:
        raise Error("several ranks need Ray: pip install 'expertly[ray]'") from None
    if ray.is_initialized():
        return
    try:
        if os.environ.get("RAY_ADDRESS", "local") != "local":
            ray.init(logging_level=logging.ERROR)
        else:
            _start_local()
    except Exception as error:  # a node that is slow to start raises nothing narrower
        raise Error(f"Ray did not start: {error}") from None


def _start_local() -> None:
    """It talks to nothing but this machine, and ends with this process."""
    from unittest import mock

    import ray
    from ray._private import node, ray_constants

    with (
        mock.patch.dict(os.environ, _LOCAL_ONLY),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, that process asks the clouds' metadata services
        # where it is. Ray has no switch for it.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        ray.init("local", num_cpus=1, include_dashboard=False, logging_level=logging.ERROR)


def own_gpu() -> str:
    """The GPU that Ray gave this actor. Ray may have been told to leave the others visible."""
    import ray

    given = ray.get_runtime_context().get_accelerator_ids().get("GPU")
    if not given:  # a seated rank, which sees only its own
        return "cuda:0"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"cuda:{visible.split(',').index(given[0]) if visible else given[0]}"


class RayStore:
    """Where the ranks of one group find each other."""

    PATIENCE = 120  # seconds

    def __init__(self, group: str) -> None:
        from ray.experimental import internal_kv

        self._table, self._group = internal_kv, f"expertly/{group}/"

    def set(self, key: str, value: bytes) -> None:
        self._table._internal_kv_put(self._group + key, value)

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + self.PATIENCE
        while (value := self._table._internal_kv_get(self._group + key)) is None:
            if time.monotonic() > deadline:
                raise Error(f"another rank did not start within {self.PATIENCE} seconds")
            time.sleep(0.01)
        return bytes(value)
