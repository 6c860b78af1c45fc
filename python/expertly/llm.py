"""The engine: text or token ids in, text and token ids out."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from threading import Event
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from expertly import _core, hub, preflight
from expertly.admission import Admission, Params, Prompt
from expertly.arguments import cache_format, choice, filled, flag, weight_format, whole
from expertly.broadcast import TrainerGroup
from expertly.dispatcher import Dispatcher
from expertly.errors import Error
from expertly.outputs import Piece, Result, Trace
from expertly.progress import Progress, byte_progress, generation_progress, require_progress
from expertly.ranks.cluster import Seating, count_ranks
from expertly.ranks.remote import RemoteLLM, ranks_to_start
from expertly.ranks.worker import describe
from expertly.refit import Refit
from expertly.text import Chat, JsonGrammar, Tokenizer, load_tokenizer

__all__ = ["LLM", "Conversation", "Params", "Prompt"]

Conversation = Sequence[Mapping[str, Any]]
Value = TypeVar("Value")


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
        ranks: Seating | _core.Collective = 1,
        *,
        backend: str = "auto",
        fp8_activations: bool = False,
        quantize_head: str | None = None,
        kv_format: str = "bf16",
        random_weights: bool = False,
        progress: Progress = None,
        max_sequences: int | None = None,
        step_tokens: int | None = None,
        cache_tokens: int | None = None,
        revision: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        draft: str | os.PathLike[str] | None = None,
        draft_tokens: int | None = None,
        attention_ranks: int | None = None,
    ) -> None:
        require_progress(progress)
        options = filled(
            _core.LlmOptions(),
            device=str(device),
            backend=str(backend),
            quantize=weight_format(quantize),
            quantize_head=weight_format(quantize_head),
            max_context=max_context,
            memory_fraction=memory_fraction,
            batch_invariant=batch_invariant,
            fp8_activations=fp8_activations,
            kv_format=cache_format(kv_format),
            random_weights=random_weights,
            max_sequences=max_sequences,
            step_tokens=step_tokens,
            cache_tokens=cache_tokens,
            draft_tokens=draft_tokens,
            attention_ranks=attention_ranks,
        )
        if not (spread := ranks_to_start(ranks, options)) and options.backend == "auto":
            options.device = _core.resolve_device(options.device)
        size = options.collective.size if options.collective else count_ranks(spread or 1)
        if attention_ranks is not None and (attention_ranks < 1 or size % attention_ranks):
            raise Error(f"attention_ranks is {attention_ranks}, and must divide ranks ({size})")
        if random_weights and chat_template is not None:
            raise Error("chat_template cannot be combined with random_weights, which loads no tokenizer")

        def check_with_draft(draft_config: Path) -> None:
            options.draft = str(draft_config.parent)
            found = hub.resolve(model, weights=False, revision=revision)  # its shards may be yet to come
            preflight.check_llm(found / "config.json" if found.is_dir() else found, options, spread)

        options.draft = hub.resolve_draft(
            draft, weights=not random_weights, progress=progress is not False, check=check_with_draft
        )
        folder = hub.resolve(
            model,
            weights=not random_weights,
            progress=progress is not False,
            revision=revision,
            check=lambda config: preflight.check_llm(config, options, spread),
        )
        tokenizer = None if random_weights else load_tokenizer(folder, chat_template)
        if tokenizer and tokenizer.eos_token_id is not None:
            options.end_tokens = [tokenizer.eos_token_id]
        with byte_progress("Loading", False if random_weights else progress) as update:
            if spread:
                remote = RemoteLLM(spread, folder, options, update)
                self._native, self.ranks = cast(_core.LLM, remote), remote.ranks
                self._dispatcher = Dispatcher(self._native, remote)
            else:
                options.progress = update
                self._native = _core.LLM(folder, options)
                self.ranks = [describe(self._native)]
                self._dispatcher = Dispatcher(self._native)
            weakref.finalize(self, self._dispatcher.close).atexit = False
        self._progress = progress
        self.info = self._native.info
        self.device: str = self._native.device
        self.max_context: int = self._native.max_context
        self.cache_bytes: int = self._native.cache_bytes
        self.scratch_bytes: int = self._native.scratch_bytes
        self.tokenizer = tokenizer
        for warning in self.info.warnings:
            warnings.warn(warning, stacklevel=2)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._admission.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        self._admission = Admission(tokenizer, self.info, self.max_context)

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Result]:
        """One result for each prompt. `params` may be a list, with an entry for each.

        A completion that fails has the finish reason "error", and gives a warning; the others are unharmed.
        """
        requests = self._admission.requests(prompts, params)
        with generation_progress(len(requests), self._progress) as update:
            self._dispatcher.generate(requests, update)
        for request in requests:
            if error := request.completion.error:
                warnings.warn(f"prompt {request.index} failed: {error}", RuntimeWarning, stacklevel=2)
        return [request.result for request in requests if request.choice == 0]

    def stream(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> Iterator[Piece]:
        """As generate, a token at a time. Closing the iterator cancels what is unfinished."""
        return self._dispatcher.stream(self._admission.requests(prompts, params), self)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        **template_variables: Any,
    ) -> list[Result]:
        """The next reply in one conversation, or in each of several."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        prompts = [
            self._chat.prompt(each, limit=self.max_context, **template_variables) for each in conversations
        ]
        continued = bool(template_variables.get("continue_final_message"))
        return self.generate(prompts, self._admission.chat_params(prompts, params, continued))

    def chat_prompt(self, messages: Conversation, **template_variables: Any) -> list[int]:
        """The token ids that the model's chat template makes of a conversation."""
        return self._chat.prompt(messages, **template_variables)

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """[tokens, vocabulary]: row i predicts token i + 1."""
        return self._call(self._native.logits, self._admission.token_ids(prompt))

    def trace(self, prompt: Prompt, step_tokens: int | Sequence[int] | None = None) -> Trace:
        """Each block's input and output, and the chosen experts, from the kernels that generation runs.

        `step_tokens` is the size of each step; the last repeats. [n, 1] reads n tokens and decodes the rest.
        """
        sizes = [] if step_tokens is None else np.atleast_1d(np.array(step_tokens, object)).tolist()
        ids = self._admission.token_ids(prompt)
        return Trace(*self._call(self._native.trace, ids, [whole("step_tokens", n) for n in sizes]))

    def stats(self) -> _core.EngineStats:
        """Requests and pages now, and totals since the start."""
        return self._dispatcher.call(self._native.stats)

    def expert_load(self, reset: bool = False) -> NDArray[np.int64]:
        """[MoE layers, experts]: the tokens that each expert has taken since the last reset."""
        return self._call(self._native.expert_load, flag("reset", reset))

    def pause(self, mode: str = "abort") -> None:
        """Stops generating, so that a refit or sleep may follow. New requests wait for resume().

        Unfinished requests end ("abort"), will recompute their KV ("retract"), or keep it ("in_place").
        """
        self._dispatcher.pause(choice("pause mode", mode, _core.Pause))

    def resume(self) -> None:
        """Fails, and stays paused, if the engine is asleep or a refit is open or has left gaps."""
        self._call(self._dispatcher.resume)

    @property
    def paused(self) -> bool:
        return self._dispatcher.paused

    def flush_cache(self) -> None:
        """Empties the prefix cache, as every refit and sleep does."""
        self._call(self._native.flush_cache)

    def refit(self, partial: bool = False) -> Refit:
        """Opens a replacement of the weights. With `partial`, tensors that are not sent keep their values."""
        return Refit(self._call(self._native.refit, flag("partial", partial)), self._borrow)

    def refit_from(
        self, model: str | os.PathLike[str], partial: bool = False, *, revision: str | None = None
    ) -> None:
        """Replaces the weights with a checkpoint's. Its names, shapes and coverage are checked first."""
        folder = hub.resolve(
            model, progress=self._progress is not False, revision=revision, check=preflight.check_family
        )
        partial, interrupted = flag("partial", partial), Event()

        def advance(done: int, total: int) -> None:
            if interrupted.is_set():
                raise KeyboardInterrupt
            update(done, total)

        with byte_progress("Refitting", self._progress) as update:
            self._dispatcher.call(
                lambda: self._native.refit_from(folder, partial, advance),
                self._dispatcher.between_batches,
                interrupt=interrupted.set,
            )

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
        return self._call(self._native.checksums)

    def sleep(self, weights: bool | str = False) -> None:
        """Gives back the KV cache and the scratch, and optionally the weights. Addresses stay reserved.

        With weights="host", they wait in pinned host memory, and wake() brings them back with no refit.
        """
        if not isinstance(weights, str):
            self._call(self._native.sleep, flag("weights", weights))
        elif weights == "host":
            self._call(self._native.park)
        else:
            raise Error(f'weights is {weights!r:.80}, and must be True, False or "host"')

    def wake(self, kv_cache: bool = True) -> None:
        """Takes the memory again. Without `kv_cache`, only the weights', which is enough for a refit."""
        self._call(self._native.wake, flag("kv_cache", kv_cache))

    def _call(self, function: Callable[..., Value], *args: object) -> Value:
        return self._dispatcher.call(lambda: function(*args), self._dispatcher.between_batches)

    def _borrow(self, function: Callable[..., Value], *args: object) -> Value:
        return self._dispatcher.borrow(lambda: function(*args), self._dispatcher.between_batches)

    @property
    def _chat(self) -> Chat:
        return self._admission.chat

    @property
    def _grammar(self) -> JsonGrammar:
        return self._admission.grammar
