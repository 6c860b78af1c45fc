"""The driver's side: one engine, on the GPUs of some of verl's workers."""

import asyncio
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutReplica

from expertly.ranks.cluster import Seat
from expertly.verl.server import Server, server_name


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        """In the workers' placement group. They have booked the GPUs, so the engine books nothing."""
        seats = await asyncio.gather(*(worker.__ray_call__.remote(_seat) for worker in self.workers))
        role = "reward_" if self.is_reward_model else "teacher_" if self.is_teacher_model else ""
        visible = {"CUDA_VISIBLE_DEVICES": seats[0].gpu or ""}
        actor: Any = ray.remote(Server)
        server = actor.options(
            name=server_name(self.replica_rank, role) + self.name_suffix,
            num_cpus=0,
            scheduling_strategy=PlacementGroupSchedulingStrategy(seats[0].group),
            runtime_env={"env_vars": visible | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},
            max_concurrency=2**20,  # or requests that wait for a resume could keep that very call out
        ).remote(self.config, self.rollout_mode)
        self.servers, self._server_handle = [server], server
        model = omega_conf_to_dataclass(self.model_config)
        self._server_address = await server.launch.remote(model.local_path, model.path, list(seats))


def _seat(_worker: object) -> Seat:
    gpus = ray.get_runtime_context().get_accelerator_ids().get("GPU")
    return Seat(ray.util.get_current_placement_group(), gpus[0] if gpus else None)
