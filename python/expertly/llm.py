"""The engine: text or token ids in, text and token ids out."""

from __future__ import annotations

import numbers
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from expertly import _core, hub
from expertly.arguments import choice, filled, flag, weight_format, whole
from expertly.broadcast import TrainerGroup
from expertly.dispatcher import Dispatcher
from expertly.errors import Error
from expertly.outputs import Piece, Result, Trace
from expertly.progress import Progress, byte_progress, generation_progress, require_progress
from expertly.ranks.remote import RemoteLLM, ranks_to_start
from expertly.ranks.worker import describe
from expertly.refit import Refit
from expertly.request import Request
from expertly.sampling import SamplingParams
from expertly.text import Tokenizer, load_tokenizer
from expertly.text.grammar import JsonGrammar

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A model, loaded from a folder or a Hugging Face Hub id. Threads may share it."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str = "auto",
        quantize: str | None = None,
        max_context: int | None = None,
        memory_fraction: float = 0.9,
        batch_invariant: bool = False,
        ranks: int | _core.Collective = 1,
        *,
        backend: str = "auto",
        fp8_activations: bool = False,
        random_weights: bool = False,
        progress: Progress = None,
        max_sequences: int | None = None,
        step_tokens: int | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        require_progress(progress)
        options = filled(
            _core.LlmOptions(),
            device=str(device),
            backend=str(backend),
            quantize=weight_format(quantize),
            max_context=max_context,
            memory_fraction=memory_fraction,
            batch_invariant=batch_invariant,
            fp8_activations=fp8_activations,
            random_weights=random_weights,
            max_sequences=max_sequences,
            step_tokens=step_tokens,
            cache_tokens=cache_tokens,
        )
        if not (spread := ranks_to_start(ranks, options)) and backend == "auto":
            options.device = _core.resolve_device(options.device)
        folder = hub.resolve(model, weights=not random_weights, progress=progress is not False)
        self.tokenizer: Tokenizer | None = None if random_weights else load_tokenizer(folder)
        with byte_progress("Loading", False if random_weights else progress) as update:
            if spread:
                remote = RemoteLLM(spread, folder, options)
                self._native, self.ranks = cast(_core.LLM, remote), remote.ranks
            else:
                options.progress = update
                self._native = _core.LLM(folder, options)
                self.ranks = [describe(self._native)]
        self._lock = threading.RLock()
        self._progress = progress
        self._dispatcher = Dispatcher(self._native, self._lock)
        self.info = self._native.info
        self.device: str = self._native.device
        self.max_context: int = self._native.max_context
        self.cache_bytes: int = self._native.cache_bytes
        self.scratch_bytes: int = self._native.scratch_bytes
        for warning in self.info.warnings:
            warnings.warn(warning, stacklevel=2)

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Result]:
        """One result for each prompt. `params` may be a list, with an entry for each.

        A completion that fails has the finish reason "error", and gives a warning; the others are unharmed.
        """
        requests = self._requests(prompts, params)
        with (
            self._lock,
            generation_progress(len(requests), self._progress) as advance,
            closing(self._dispatcher.run(requests)) as pieces,
        ):
            for piece in pieces:
                advance(piece.finish_reason is not None)
        for request in requests:
            if error := request.completion.error:
                warnings.warn(f"prompt {request.index} failed: {error}", RuntimeWarning, stacklevel=2)
        return [request.result for request in requests if request.choice == 0]

    def stream(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> Iterator[Piece]:
        """As generate, a token at a time. Closing the iterator cancels what is unfinished."""
        return self._dispatcher.run(self._requests(prompts, params))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        **template_variables: Any,
    ) -> list[Result]:
        """The next reply in one conversation, or in each of several."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        return self.generate([self.chat_prompt(each, **template_variables) for each in conversations], params)

    def chat_prompt(self, messages: Conversation, **template_variables: Any) -> list[int]:
        """The token ids that the model's chat template makes of a conversation."""
        return self._tokenizer().encode_chat(messages, **template_variables)

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """[tokens, vocabulary]: row i predicts token i + 1."""
        with self._lock:
            return self._native.logits(self._token_ids(prompt))

    def trace(self, prompt: Prompt, step_tokens: int | Sequence[int] | None = None) -> Trace:
        """Each block's input and output, and the chosen experts, from the kernels that generation runs.

        `step_tokens` is the size of each step; the last repeats. [n, 1] reads n tokens and decodes the rest.
        """
        sizes = [] if step_tokens is None else np.atleast_1d(np.array(step_tokens, object)).tolist()
        with self._lock:
            return Trace(
                *self._native.trace(self._token_ids(prompt), [whole("step_tokens", n) for n in sizes])
            )

    def stats(self) -> _core.EngineStats:
        """Requests and pages now, and totals since the start."""
        with self._lock:
            return self._native.stats()

    def expert_load(self, reset: bool = False) -> NDArray[np.int64]:
        """[MoE layers, experts]: the tokens that each expert has taken since the last reset."""
        with self._lock:
            return self._native.expert_load(flag("reset", reset))

    def pause(self, mode: str = "abort") -> None:
        """Stops generating, so that a refit or sleep may follow. New requests wait for resume().

        Unfinished requests end ("abort"), will recompute their KV ("retract"), or keep it ("in_place").
        """
        self._dispatcher.pause(choice("pause mode", mode, _core.Pause))

    def resume(self) -> None:
        """Fails, and stays paused, if the engine is asleep or a refit is open or has left gaps."""
        self._dispatcher.resume()

    @property
    def paused(self) -> bool:
        return self._dispatcher.paused

    def flush_cache(self) -> None:
        """Empties the prefix cache, as every refit and sleep does."""
        with self._lock:
            self._native.flush_cache()

    def refit(self, partial: bool = False) -> Refit:
        """Opens a replacement of the weights. With `partial`, tensors that are not sent keep their values."""
        with self._lock:
            return Refit(self._native.refit(flag("partial", partial)), self._lock)

    def refit_from(self, model: str | os.PathLike[str], partial: bool = False) -> None:
        """Replaces the weights with a checkpoint's. Its names, shapes and coverage are checked first."""
        folder = hub.resolve(model, progress=self._progress is not False)
        with self._lock, byte_progress("Refitting", self._progress) as update:
            self._native.refit_from(folder, flag("partial", partial), update)

    def join_trainer(
        self,
        host: str,
        port: int,
        rank_offset: int,
        world_size: int,
        *,
        name: str = "weight_update_group",
        backend: str = "nccl",
        timeout: float = 300.0,
    ) -> TrainerGroup:
        """Joins a trainer's torch.distributed group, with one place for each rank from `rank_offset` on."""
        return TrainerGroup(self._native, host, port, rank_offset, world_size, name, backend, timeout)

    @property
    def failure(self) -> str | None:
        """Why the ranks were stopped, if one was lost. Nothing runs after that."""
        return self._native.team.failure if isinstance(self._native, RemoteLLM) else None

    @property
    def weight_version(self) -> int:
        """0 after loading, and one more with each committed refit."""
        return self._native.weight_version

    def checksums(self) -> dict[str, int]:
        """Of each tensor as it is held, with its scales. Equal weights give equal sums on every device."""
        with self._lock:
            return self._native.checksums()

    def sleep(self, weights: bool = False) -> None:
        """Gives back the KV cache and the scratch, and optionally the weights. Addresses stay reserved."""
        with self._lock:
            self._native.sleep(flag("weights", weights))

    def wake(self, kv_cache: bool = True) -> None:
        """Takes the memory again. Without `kv_cache`, only the weights', which is enough for a refit."""
        with self._lock:
            self._native.wake(flag("kv_cache", kv_cache))

    @cached_property
    def _grammar(self) -> JsonGrammar:
        """Makes the matchers that enforce JSON. The first use indexes the vocabulary."""
        return JsonGrammar(self._tokenizer(), self.info.vocab_size, self.info.end_tokens)

    def _tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise Error(
                "the model has no tokenizer (tokenizer.json or tiktoken.model), so it takes token ids only"
            )
        return self.tokenizer

    def _token_ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer().encode(prompt)
        ids = _listed("a prompt", prompt)
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self.info.vocab_size:
            return ids  # the usual case, with no Python call for each token
        return [whole("token id", token) for token in ids]

    def _requests(self, prompts: Prompt | Sequence[Prompt], params: Params) -> list[Request]:
        batch = [prompts] if isinstance(prompts, str) else _listed("prompts", prompts)
        if batch and isinstance(batch[0], numbers.Number):
            batch = [batch]
        params = SamplingParams() if params is None else params
        each = list(params) if isinstance(params, Sequence) else [params] * len(batch)
        if len(each) != len(batch):
            raise Error(f"there are {len(batch)} prompts and {len(each)} sets of params")
        requests = []
        for index, (prompt, own) in enumerate(zip(batch, each, strict=True)):
            if not isinstance(own, SamplingParams):
                raise Error(f"params is {own!r}, and must be an expertly.SamplingParams")
            own._validate()  # its fields may have been changed
            result = Result(prompt if isinstance(prompt, str) else None, self._token_ids(prompt), [])
            for _ in range(own.n):
                matcher = own._new_matcher(lambda: self._grammar)
                requests.append(Request(index, result, own, matcher, self.tokenizer, self.info))
        matchers = [id(request.matcher) for request in requests if request.matcher is not None]
        if len(set(matchers)) < len(matchers):
            raise Error("one matcher cannot serve several completions: pass a function that makes one")
        return requests


def _listed(name: str, items: Any) -> list[Any]:
    items = items.tolist() if hasattr(items, "tolist") else items
    if not isinstance(items, Iterable) or isinstance(items, bytes | Mapping):
        raise Error(f"{name} must be text or a list, and is a {type(items).__name__}")
    return list(items)
