"""Importing this module gives transformers `experts_implementation="expertly"`."""

from __future__ import annotations

import ctypes
import functools
import json
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from expertly import _core, arrays, options
from expertly.errors import Error
from expertly.identify import identify

Experts = Any  # a module whose class has transformers' @use_experts_implementation


@torch.library.custom_op("expertly::experts", mutates_args=())
def _run(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
) -> Tensor:
    biases = [None if bias is None else arrays.packed(bias, "float32") for bias in (gate_up_bias, down_bias)]
    gate_up_view, down_view = (None if bias is None else arrays.view("a bias", bias) for bias in biases)
    experts = _core.BorrowedExperts(
        arrays.view("gate_up", gate_up),
        arrays.view("down", down),
        _decode(activation),
        gate_up_view,
        down_view,
    )
    ids, weights = arrays.routing_arrays(ids, weights, len(down))
    y = x.new_empty(x.shape)
    workspace, _alive = arrays.workspace(x, "cpu", experts.scratch_bytes(len(x), ids.shape[-1]))
    experts.run(
        arrays.view("x", x),
        arrays.view("ids", ids),
        arrays.view("weights", weights),
        arrays.view("out", y),
        workspace,
    )
    return y


# An operator, so that compiled code raises the same Error as eager code and not a tracing failure.
@torch.library.custom_op("expertly::refuse", mutates_args=())
def _refuse(x: Tensor, reason: str) -> Tensor:
    raise Error(reason)


@_run.register_fake
@_refuse.register_fake
def _shape_of_result(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _encode(experts: Experts) -> str:
    """The module's activation as text, which an operator can take. Empty if we have no such activation."""

    def function(gate: Tensor, up: Tensor) -> Any:
        return experts._apply_gate(torch.cat([gate, up], -1)) if experts.has_gate else experts.act_fn(up)

    try:
        found = identify(function, experts.has_gate)
    except RuntimeError:  # it has weights of its own, which do not fit the probe
        return ""
    return json.dumps([type(found).__name__, vars(found)]) if found else ""


@functools.cache
def _decode(activation: str) -> _core.Activation:
    kind, fields = json.loads(activation)
    found: options.Activation = getattr(options, kind)(**fields)
    return found._native()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _encode_while_tracing(address: int) -> str:
    # Dynamo hands such a function constants only. It does allow a module's id, and guards on it.
    return _encode(ctypes.cast(address, ctypes.py_object).value)


def _activation_of(experts: Experts) -> str:
    if not hasattr(experts, "_expertly_activation"):
        if torch.compiler.is_compiling():
            return str(_encode_while_tracing(id(experts)))
        experts._expertly_activation = _encode(experts)
    return str(experts._expertly_activation)


def _why_not(experts: Experts, tensors: list[Tensor | None]) -> str:
    if experts.is_transposed or not experts.is_concatenated:
        layout = "transposed" if experts.is_transposed else "interleaved"
        return f"its weights are {layout}, and the kernels could read them only from a second copy"
    if getattr(experts, "has_post_expert_norm", False):
        return "it normalises each expert's output, which the kernels do not"
    if not _activation_of(experts):
        return "its activation is none of SwiGLU, GeGLU, SiTU and ReLU2"
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors):
        return "this call needs gradients, and the kernels compute none: use torch.no_grad()"
    return ""


def experts_forward(
    experts: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Stands in for the forward method of an experts module, and reads its parameters where they lie."""
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    biases = [getattr(experts, f"{name}_bias") if experts.has_bias else None for name in (first, "down_proj")]
    tensors = [hidden_states, top_k_index, top_k_weights, getattr(experts, first), experts.down_proj, *biases]
    result: Tensor
    if reason := _why_not(experts, tensors):
        result = _refuse(hidden_states.detach(), f"expertly cannot run {type(experts).__name__}: {reason}")
    else:
        result = _run(*tensors, _activation_of(experts))
    return result


ALL_EXPERTS_FUNCTIONS.register("expertly", experts_forward)
