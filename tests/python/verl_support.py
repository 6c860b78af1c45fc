"""A worker of verl's, for Ray to start. verl's own training engines run only on GPUs."""

from safetensors.torch import load_file
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.rollout.base import get_rollout_class


class Trainer(Worker):
    """Calls its rollout adapter as verl's ActorRolloutRefWorker does."""

    def __init__(self, config, model_config):
        super().__init__()
        self.rollout = get_rollout_class(config.name)(
            config=config, model_config=model_config, device_mesh=None
        )

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def train(self, checkpoint):
        self.weights = load_file(f"{checkpoint}/model.safetensors")

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps, mode="naive", peft_config=None):
        await self.rollout.resume(tags=["weights"])
        pairs = (pair for pair in self.weights.items())
        await self.rollout.update_weights(
            pairs, peft_config=peft_config, base_sync_done=True, global_steps=global_steps
        )
        assert next(pairs, None) is None
        await self.rollout.resume(tags=["kv_cache"])
