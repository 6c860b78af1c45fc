"""Routing and activation as plain values, and their translation for the C++ core."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass

from expertly import _core
from expertly.arguments import choice, filled, flag


@dataclass(frozen=True)
class Routing:
    """How a token picks its experts. docs/layer.md gives each family's rule."""

    top_k: int
    scoring: str = "softmax"  # or "sigmoid", "sqrt_softplus", "sparse_mixer"
    normalize: bool = False  # with softmax, this is softmax after top-k
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    _: KW_ONLY
    group_score: str | None = None  # "max" or "top2_sum"; by default "max" only with softmax
    logit_bias: bool = False
    soft_cap: float | None = None
    weight_on_input: bool = False
    jitter: float = 0.0  # of "sparse_mixer"

    def _native(self) -> _core.Routing:
        scoring = choice("scoring", self.scoring, _core.Scoring)
        usual = "max" if scoring == _core.Scoring.softmax else "top2_sum"
        group_score = usual if self.group_score is None else self.group_score
        converted = {
            "scoring": scoring,
            "group_score": choice("group_score", group_score, _core.GroupScore),
            "soft_cap": 0.0 if self.soft_cap is None else self.soft_cap,
        }
        return filled(_core.Routing(), **(vars(self) | converted))


def _activation(kind: _core.ActivationKind, **fields: float | None) -> _core.Activation:
    bounded = {name: math.inf if value is None else value for name, value in fields.items()}
    return filled(_core.Activation(), kind=kind, **bounded)


@dataclass(frozen=True)
class SwiGLU:
    """g * sigmoid(alpha * g) * (u + up_offset), with g at most `limit` and u within it."""

    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    @classmethod
    def gpt_oss(cls, limit: float = 7.0) -> SwiGLU:
        return cls(limit, alpha=1.702, up_offset=1.0)

    def _native(self) -> _core.Activation:
        return _activation(_core.ActivationKind.swiglu, **vars(self))


@dataclass(frozen=True)
class GeGLU:
    """gelu(g) * u, with the exact GELU or its tanh approximation."""

    approximate: bool = False

    def _native(self) -> _core.Activation:
        kinds = _core.ActivationKind
        return _activation(kinds.geglu_tanh if flag("approximate", self.approximate) else kinds.geglu)


@dataclass(frozen=True)
class ReLU2:
    """max(u, 0) ** 2. The experts have no gate."""

    def _native(self) -> _core.Activation:
        return _activation(_core.ActivationKind.relu2)


@dataclass(frozen=True)
class SiTU:
    """beta * tanh(g / beta) * sigmoid(g) * linear_beta * tanh(u / linear_beta), or u with no linear_beta."""

    beta: float = 1.0
    linear_beta: float | None = None

    def _native(self) -> _core.Activation:
        return _activation(_core.ActivationKind.situ, **vars(self))


Activation = SwiGLU | GeGLU | ReLU2 | SiTU
