"""A trainer's live model, as the tensors of a plain one. PyTorch and PEFT are never imported here."""

from __future__ import annotations

import copy
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from expertly.arrays import Array
from expertly.errors import Error

Module = Any  # a torch.nn.Module

# Where torch.compile, DDP, activation checkpointing and FSDP1 keep the module that they wrap.
_WRAPPED = ("_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class PolicyTensors(Iterator[tuple[str, Array]]):
    """An iterator that makes each tensor only when it is asked for."""

    def __init__(self, model: Module) -> None:
        self._pairs = _walk(model, "", set())

    def __next__(self) -> tuple[str, Array]:
        return next(self._pairs)


def policy_tensors(model: Module) -> Iterator[tuple[str, Array]]:
    """Names and tensors for Refit.load or SharedBucket.pack_in_turns, one at a time.

    Wrappers are left out of the names, FSDP2's shards are gathered, and PEFT's active adapters are merged
    in float32, on a copy. Gathering is collective: every rank of a sharded model must iterate to the end.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise Error(f"model is a {type(model).__name__}, and must be a torch.nn.Module")
    for module in model.modules():
        if _is(module, "torch.distributed.fsdp", "FSDPModule"):
            module.reshard()  # a forward pass may have left a copy in the compute dtype
    return PolicyTensors(model)


@contextmanager
def finishing(tensors: object) -> Iterator[None]:
    """After an error, takes the rest of a policy's tensors: its other ranks are waiting to gather them."""
    try:
        yield
    except Error:
        if isinstance(tensors, PolicyTensors):
            deque(tensors, maxlen=0)
        raise


def _walk(module: Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, Array]]:
    if (inner := _unwrapped(module)) is not None:
        yield from _walk(inner, prefix, seen)
    elif _is(module, "peft.tuners.tuners_utils", "BaseTunerLayer"):
        yield from _walk(_merged(module, prefix.removesuffix(".")), prefix, set())
    else:
        # As in a state_dict: the correction bias is a persistent buffer, and RoPE's tables are not.
        for name, tensor in (module._parameters | module._buffers).items():
            if not (tensor is None or name in module._non_persistent_buffers_set or id(tensor) in seen):
                seen.add(id(tensor))  # a tied head is sent once
                yield prefix + name, _gathered(tensor)
        for name, child in module.named_children():
            yield from _walk(child, f"{prefix}{name}.", seen)


def _unwrapped(module: Module) -> Module | None:
    if _is(module, "peft", "PeftModel"):
        if module.active_peft_config.is_prompt_learning:
            raise Error("the policy has a learned prompt, which cannot be merged into its weights")
        return module.base_model
    if _is(module, "peft.tuners.tuners_utils", "BaseTuner"):
        return module.model
    if _is(module, "peft.utils.other", "TrainableTokensWrapper"):
        return module.token_adapter
    if _is(module, "peft.utils.other", "ModulesToSaveWrapper"):
        active = [] if module.disable_adapters else module.active_adapters
        trained = (module.modules_to_save[name] for name in active if name in module.modules_to_save)
        return next(trained, module.original_module)
    return next((module._modules[name] for name in _WRAPPED if name in module._modules), None)


def _merged(layer: Module, name: str) -> Module:
    """The base of a copy of the layer, once PEFT has merged into it what a forward pass would apply."""
    torch = sys.modules["torch"]
    weights = list(layer.get_base_layer().parameters())
    if not all(weight.is_floating_point() and weight.element_size() > 1 for weight in weights):
        raise Error(f"{name} is quantised in the trainer, so its adapter cannot be merged")
    layer = _float32_copy(layer)
    with torch.no_grad(), torch.autocast(next(layer.parameters()).device.type, enabled=False):
        while _is(layer, "peft.tuners.tuners_utils", "BaseTunerLayer"):  # fused experts have one per tensor
            if layer.disable_adapters and layer.merged:
                layer.unmerge()
            elif not (layer.disable_adapters or layer.merged):
                layer.merge()
            layer = layer.base_layer
    return layer


def _float32_copy(module: Module) -> Module:
    """Not a deepcopy, which FSDP2 forbids, and which would follow hooks to the whole model."""
    torch = sys.modules["torch"]
    twin = object.__new__(type(module))
    for key, value in vars(module).items():
        vars(twin)[key] = copy.copy(value) if isinstance(value, list | dict) else value
    for name, parameter in module._parameters.items():
        if parameter is not None:
            twin._parameters[name] = torch.nn.Parameter(_gathered(parameter).to(torch.float32, copy=True))
    for name, child in module.named_children():
        twin._modules[name] = _float32_copy(child)
    return twin


def _gathered(tensor: Array) -> Array:
    tensor = tensor.detach()
    if _is(tensor, "torch.distributed.tensor", "DTensor"):
        return tensor.to(tensor.device_mesh.device_type).full_tensor()  # its shard may be offloaded
    return tensor


def _is(value: object, module: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))
