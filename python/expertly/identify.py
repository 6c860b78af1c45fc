"""Which of our activations a PyTorch function is, found from its values and not from its name."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from expertly.options import Activation, GeGLU, ReLU2, SiTU, SwiGLU

Gate = Callable[[Tensor, Tensor], Tensor]  # of the gate's output and the up output

_HUGE = 1e6  # beyond any limit or cap


def identify(function: Gate, gated: bool) -> Activation | None:
    """Reads each kind's parameters off `function`, and keeps the one that agrees with it on a grid."""
    magnitudes = torch.logspace(-2, 4, 49, dtype=torch.float64, device="cpu")
    axis = torch.cat([-magnitudes, magnitudes])
    gate, up = (each.reshape(-1, 1) for each in torch.meshgrid(axis, axis, indexing="ij"))
    expected = function(gate.clone(), up.clone()).double()
    # Wide enough for a function that works in float32, and too narrow for the other form of GELU.
    tolerance = 1e-4 * expected.abs() + 1e-5 * (1 + up.abs())
    candidates: list[Activation] = [ReLU2()]
    if gated:
        candidates = [_as_swiglu(function), GeGLU(), GeGLU(approximate=True), _as_situ(function)]
    for candidate in candidates:
        finite = all(math.isfinite(value or 0) for value in vars(candidate).values())
        if finite and ((_evaluate(candidate, gate, up) - expected).abs() <= tolerance).all():
            return candidate
    return None


def _at(function: Gate, gate: float, up: float) -> Tensor:
    return function(*torch.tensor([[[gate]], [[up]]], dtype=torch.float64, device="cpu")).double()


def _rounded(value: Tensor) -> float:
    return float(f"{value.item():.6g}")


def _bound(value: Tensor) -> float | None:
    return _rounded(value) if value < _HUGE / 2 else None


def _as_swiglu(function: Gate) -> SwiGLU:
    small = 0.25  # within any limit
    slope = (_at(function, small, small) - _at(function, small, 0)) / small
    up_offset = _at(function, small, 0) / slope
    limit = _at(function, small, _HUGE) / slope - up_offset
    return SwiGLU(_bound(limit), _rounded(torch.logit(slope / small) / small), _rounded(up_offset))


def _as_situ(function: Gate) -> SiTU:
    tiny = 1e-4  # where tanh is linear
    beta = _at(function, _HUGE, tiny) / tiny
    return SiTU(_rounded(beta), _bound(_at(function, _HUGE, _HUGE) / beta))


def _evaluate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    match activation:
        case SwiGLU(limit, alpha, up_offset):
            if limit is not None:
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            return gate * torch.sigmoid(alpha * gate) * (up + up_offset)
        case SiTU(beta, linear_beta):
            if linear_beta is not None:
                up = linear_beta * torch.tanh(up / linear_beta)
            return beta * torch.tanh(gate / beta) * torch.sigmoid(gate) * up
        case GeGLU(approximate):
            return torch.nn.functional.gelu(gate, approximate="tanh" if approximate else "none") * up
        case ReLU2():
            return up.relu().square()
