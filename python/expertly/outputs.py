"""What generation returns."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass
class Completion:
    """Log-probabilities and ranks are those of the request's `logprobs_mode`."""

    text: str = ""  # without the end token or the stop string; empty if the model has no tokenizer
    token_ids: list[int] = field(default_factory=list)  # with them
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    experts: NDArray[np.int32] | None = None  # [prompt and output tokens but the last, MoE layers, top_k]
    error: str | None = None

    # How it was made, which is no part of its value.
    weight_versions: list[int] = field(default_factory=list, compare=False)  # of each token
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, that the prefix cache gave
    stop_reason: str | int | None = field(default=None, compare=False)  # the stop string, or the last token

    ranks: list[int] | None = None  # of each token; the likeliest has rank 1
    # For each token, the ids that it was drawn from, ascending.
    candidates: list[NDArray[np.int32]] | None = field(default=None, compare=False)
    queue_seconds: float = field(default=0.0, compare=False)  # until the request first ran


@dataclass
class Result:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[Completion]  # `n` of them

    # An entry for each token of the prompt, which is None for those that were not scored.
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    prompt_ranks: list[int | None] | None = None


@dataclass(slots=True)
class Piece:
    """One token of a stream. Its text may be empty, or include text that was held back before."""

    index: int  # of the prompt
    token_id: int | None  # None when an abort, an error or max_tokens=0 ends the completion
    text: str
    finish_reason: str | None
    choice: int = 0  # which of the prompt's `n` completions
    logprob: float | None = None  # whenever there is a token
    top_logprobs: dict[int, float] | None = None
    weight_version: int | None = None  # likewise
    error: str | None = None
    rank: int | None = None
    candidates: NDArray[np.int32] | None = field(default=None, compare=False)


@dataclass(eq=False)
class Trace:
    """What each layer did. Inputs have been through their norm; outputs have yet to join the residual."""

    attention_input: NDArray[np.float32]  # [layers, tokens, hidden], as are the next three
    attention_output: NDArray[np.float32]
    mlp_input: NDArray[np.float32]  # of the dense MLP or the MoE block
    mlp_output: NDArray[np.float32]
    experts: NDArray[np.int32]  # [tokens, MoE layers, top_k]
