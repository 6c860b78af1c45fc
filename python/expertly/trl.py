"""Rollouts for TRL: `GRPOTrainer(policy, ..., rollout_func=expertly.trl.rollout_func(llm))`."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from expertly.arguments import flag
from expertly.errors import Error
from expertly.llm import LLM
from expertly.policy import policy_tensors
from expertly.sampling import SamplingParams

__all__ = ["rollout_func"]

Trainer = Any  # a trl.GRPOTrainer

# The trainer's generation_kwargs, and SamplingParams' names for them.
_SETTINGS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "stop_strings": "stop",
}
_HARMLESS = ("pad_token_id", "bos_token_id", "cache_implementation", "use_cache")
_MEDIA = ("image", "video", "audio")  # also as in "image_url" and "input_audio"


def rollout_func(llm: LLM, *, sleep: bool = False) -> Callable[[list[Any], Trainer], dict[str, Any]]:
    """Generates with the trainer's template and sampling settings, and refits whenever it has stepped.

    With `sleep`, the engine gives all of its memory back between rollouts, for a trainer on the same GPU.
    """
    if not isinstance(llm, LLM):
        raise Error(f"llm is {llm!r:.80}, and must be an expertly.LLM")
    return _Rollouts(llm, flag("sleep", sleep))


class _Rollouts:
    def __init__(self, llm: LLM, sleep: bool) -> None:
        self._llm, self._sleep = llm, sleep
        # Which weights the engine has. Each call of train() makes a new state, and counts its steps anew.
        self._state: Any = None
        self._step = self._version = -1

    def __call__(self, prompts: list[Any], trainer: Trainer) -> dict[str, Any]:
        torch = sys.modules["torch"]
        params, prompt_ids = _sampling(trainer, self._llm.info.vocab_size), _tokenized(prompts, trainer)
        # From PyTorch's generator, which the trainer seeds apart on each rank and restores on resuming.
        seeds = torch.randint(2**62, (len(prompts),), device="cpu").tolist()
        if self._sleep:
            torch.cuda.empty_cache()
            self._llm.wake()
        self._refit(trainer)
        results = self._llm.generate(prompt_ids, [replace(params, seed=seed) for seed in seeds])
        if self._sleep:
            self._llm.sleep(weights=True)
            self._state = None
        completions = [result.outputs[0] for result in results]
        for completion in completions:
            if completion.finish_reason in ("abort", "error"):
                raise Error(f"a rollout was cut short: {completion.error or 'it was aborted'}")
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [completion.token_ids for completion in completions],
            "logprobs": [completion.logprobs for completion in completions],
        }

    def _refit(self, trainer: Trainer) -> None:
        llm, state = self._llm, trainer.state
        if state is not self._state or (state.global_step, llm.weight_version) != (self._step, self._version):
            with llm.refit() as refit:
                refit.load(policy_tensors(trainer.model))
            self._state, self._step, self._version = state, state.global_step, llm.weight_version


def _sampling(trainer: Trainer, vocab_size: int) -> SamplingParams:
    if trainer.use_vllm:
        raise Error("use_vllm is set, and must not be: Expertly makes the rollouts")
    if trainer.tools:
        raise Error("the trainer has tools, and TRL gives only the first turn of a tool loop to rollout_func")
    given = {name: value for name, value in trainer.generation_kwargs.items() if value is not None}
    ends, sample = given.pop("eos_token_id", []), given.pop("do_sample", True)
    # TRL itself puts the image token here. As in transformers, an id outside the vocabulary bars nothing.
    barred = [int(token) for token in given.pop("suppress_tokens", ()) if token is not None]
    if unknown := sorted(given.keys() - _SETTINGS.keys() - set(_HARMLESS)):
        raise Error(f"generation_kwargs has {', '.join(unknown)}, which Expertly does not support")
    settings = {ours: given[theirs] for theirs, ours in _SETTINGS.items() if theirs in given}
    return SamplingParams(
        **(settings if sample else settings | {"temperature": 0.0}),
        ignore_eos=True,  # the trainer's end tokens alone count
        stop_token_ids=[ends] if isinstance(ends, int) else list(ends),
        logit_bias={token: -math.inf for token in barred if 0 <= token < vocab_size},
        logprobs=0,
        logprobs_mode="processed",
    )


def _tokenized(prompts: list[Any], trainer: Trainer) -> list[list[int]]:
    """By the trainer's own method, which knows when to add a BOS, and what each processor needs."""
    messages = (message for prompt in prompts if not isinstance(prompt, str) for message in prompt)
    for content in (message.get("content") for message in messages):
        for kind in (part["type"] for part in content) if isinstance(content, list) else ():
            if any(medium in kind for medium in _MEDIA):
                raise Error(f"a prompt has a part of type {kind!r}, and Expertly takes text only")
    return list(trainer._tokenize_prompts(prompts)[0])
