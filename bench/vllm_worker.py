"""What time_engines.py adds to the worker of vLLM 0.26.0, which imports this before it loads the model."""

import math
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


class Worker:
    """Records the chosen experts, between two calls and so never while anything is timed."""

    def record_routing(self) -> None:
        self.routing: list[torch.Tensor] = []
        self.plain_moe = MoERunner._apply_quant_method

        def recording(runner: Any, hidden_states: Any, router_logits: Any, *more: Any, **named: Any) -> Any:
            self.routing.append(router_logits.topk(runner.moe_config.experts_per_token).indices)
            return self.plain_moe(runner, hidden_states, router_logits, *more, **named)

        MoERunner._apply_quant_method = recording

    def recorded_routing(self, tokens: int) -> list[Any]:
        MoERunner._apply_quant_method = self.plain_moe
        return torch.stack(self.routing, 1)[:tokens].tolist()


def fill_as_expertly_does(_loader: object, model: torch.nn.Module, _config: object) -> None:
    """Uniform noise: products keep the size of their input, gains are near 1, and embeddings are large."""

    def uniform(tensor: torch.Tensor, deviation: float, mean: float = 0) -> None:
        tensor.uniform_(mean - deviation * 3**0.5, mean + deviation * 3**0.5)

    tensors = {name: parameter.data for name, parameter in model.named_parameters()}
    for name, tensor in tensors.items():
        if "scale" in name:
            continue
        if tensor.dtype == torch.float8_e4m3fn:
            tensor.copy_(torch.empty_like(tensor, dtype=torch.bfloat16).uniform_(-448, 448))
            tensors[name + "_scale_inv"].fill_((3 / tensor.shape[-1]) ** 0.5 / 448)
        elif tensor.dtype == torch.uint8:  # MXFP4, whose sixteen codes have a deviation of 2.93
            tensor.random_(0, 256)
            tensors[name + "_scale"].fill_(127 - round(math.log2(2.93 * (2 * tensor.shape[-1]) ** 0.5)))
        elif "norm" in name:
            uniform(tensor, 0.01, mean=1)
        elif "bias" in name or tensor.ndim == 1:
            uniform(tensor, 0.01)
        else:
            uniform(tensor, 8 if "embed" in name else tensor.shape[-1] ** -0.5)


DummyModelLoader.load_weights = fill_as_expertly_does
