"""What generation returns."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass
class Completion:
    text: str = ""  # without the end token or the stop string; empty if the model has no tokenizer
    token_ids: list[int] = field(default_factory=list)  # with them
    logprobs: list[float] | None = None  # the model's own, before temperature, top-k and top-p
    top_logprobs: list[dict[int, float]] | None = None
    finish_reason: str | None = None  # "stop" or "length"
    experts: NDArray[np.int32] | None = None  # [prompt and output tokens but the last, MoE layers, top_k]


@dataclass
class Result:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[Completion]


@dataclass(frozen=True)
class Piece:
    """One token of a stream. Its text may be empty, or include text that was held back before."""

    index: int  # of the prompt
    token_id: int
    text: str
    finish_reason: str | None
