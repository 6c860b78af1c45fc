"""The trainer's side: each of verl's workers has an adapter, and a replica's first speaks for all."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from functools import cached_property
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.utils import ensure_async_iterator

from expertly.errors import Error
from expertly.shared import SharedBucket
from expertly.verl.server import server_name

Pair = tuple[str, torch.Tensor]


class Adapter(BaseRollout):
    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1) -> None:
        super().__init__(config, model_config, device_mesh)
        own = self.config
        size = own.tensor_model_parallel_size * own.data_parallel_size * own.pipeline_model_parallel_size
        replica, rank = divmod(int(os.environ["RANK"]), size)
        self.replica_rank = replica if replica_rank == -1 else replica_rank
        self.is_leader_rank = rank == 0

    async def resume(self, tags: list[str]) -> None:
        if self.is_leader_rank:
            await self._server.wake_up.remote(tags)

    async def release(self) -> None:
        if self.is_leader_rank:
            await self._server.sleep.remote()

    async def update_weights(
        self,
        weights: Any,
        wire_format: str = "named_tensors",
        global_steps: int | None = None,
        peft_config: object = None,
        **_: Any,
    ) -> None:
        """One whole refit, through a shared bucket."""
        if wire_format != "named_tensors":
            raise Error(f"wire_format is {wire_format!r}, and Expertly takes whole tensors only")
        if peft_config is not None:
            raise Error("Expertly serves no separate adapter: set actor_rollout_ref.model.lora.merge=True")
        pairs = ensure_async_iterator(weights)
        try:
            if self.is_leader_rank:
                device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
                await asyncio.to_thread(self._send, _blocking(pairs, asyncio.get_running_loop()), device)
                if global_steps is not None:
                    await self._server.set_global_steps.remote(global_steps)
        finally:
            async for _pair in pairs:  # every worker takes part in gathering each tensor
                pass

    @cached_property
    def _server(self) -> Any:
        """verl starts the servers after the workers."""
        return ray.get_actor(server_name(self.replica_rank))

    def _send(self, pairs: Iterator[Pair], device: str) -> None:
        def update(**fields: Any) -> Any:
            return self._server.update_weights.remote(refit_id=refit_id, **fields).future().result()

        refit_id = None
        with SharedBucket(
            self.config.checkpoint_engine.update_weights_bucket_megabytes << 20, device
        ) as bucket:
            try:
                for description in bucket.pack_in_turns(pairs):
                    refit_id = update(bucket=description)["refit_id"]
            except Exception as error:
                if refit_id and not isinstance(error, ray.exceptions.RayError):  # else the server has done it
                    update(abandon=True)
                raise
        update(commit=True)


def _blocking(pairs: AsyncIterator[Pair], loop: asyncio.AbstractEventLoop) -> Iterator[Pair]:
    """For another thread. Each tensor is still made on the loop's, where verl has chosen the GPU."""

    async def take() -> Pair | None:
        return await anext(pairs, None)

    return iter(lambda: asyncio.run_coroutine_threadsafe(take(), loop).result(), None)
