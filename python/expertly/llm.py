"""The engine: text or token ids in, text and token ids out."""

from __future__ import annotations

import numbers
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expertly import _core, hub
from expertly.dispatcher import Dispatcher
from expertly.errors import Error
from expertly.options import SamplingParams, filled, flag, weight_format, whole
from expertly.outputs import Piece, Result
from expertly.progress import byte_progress
from expertly.refit import Refit
from expertly.request import Request
from expertly.text import Tokenizer, load_tokenizer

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
        ranks: int = 1,
        *,
        random_weights: bool = False,
        progress: bool | None = None,
    ) -> None:
        if ranks != 1:
            raise Error(f"ranks is {ranks!r}, and only 1 is supported")
        options = filled(
            _core.LlmOptions(),
            device=_core.resolve_device(str(device)),
            quantize=weight_format(quantize),
            max_context=max_context,
            memory_fraction=memory_fraction,
            batch_invariant=batch_invariant,
            random_weights=random_weights,
        )
        folder = hub.resolve(model, weights=not random_weights, progress=progress is not False)
        self.tokenizer: Tokenizer | None = None if random_weights else load_tokenizer(folder)
        with byte_progress("Loading", False if random_weights else progress) as options.progress:
            self._native = _core.LLM(folder, options)
        self._lock = threading.RLock()
        self._progress = progress
        self._dispatcher = Dispatcher(self._native, self._lock)
        self.info = self._native.info
        self.device: str = self._native.device
        self.max_context: int = self._native.max_context
        self.cache_bytes: int = self._native.cache_bytes
        for warning in self.info.warnings:
            warnings.warn(warning, stacklevel=2)

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Result]:
        """One result for each prompt. `params` may be a list, with an entry for each."""
        requests = self._requests(prompts, params)
        with self._lock:
            for _ in self._dispatcher.run(requests):
                pass
        return [request.result for request in requests]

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

    def refit(self, partial: bool = False) -> Refit:
        """Opens a replacement of the weights. With `partial`, tensors that are not sent keep their values."""
        with self._lock:
            return Refit(self._native.refit(flag("partial", partial)), self._lock)

    def refit_from(self, model: str | os.PathLike[str], partial: bool = False) -> None:
        """Replaces the weights with a checkpoint's. Its names, shapes and coverage are checked first."""
        folder = hub.resolve(model, progress=self._progress is not False)
        with self._lock, byte_progress("Refitting", self._progress) as update:
            self._native.refit_from(folder, flag("partial", partial), update)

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

    def _tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise Error(
                "the model has no tokenizer (tokenizer.json or tiktoken.model), so it takes token ids only"
            )
        return self.tokenizer

    def _token_ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer().encode(prompt)
        return [whole("token id", token) for token in _listed("a prompt", prompt)]

    def _requests(self, prompts: Prompt | Sequence[Prompt], params: Params) -> list[Request]:
        batch = [prompts] if isinstance(prompts, str) else _listed("prompts", prompts)
        if batch and isinstance(batch[0], numbers.Number):
            batch = [batch]
        params = SamplingParams() if params is None else params
        each = list(params) if isinstance(params, Sequence) else [params] * len(batch)
        if len(each) != len(batch):
            raise Error(f"there are {len(batch)} prompts and {len(each)} sets of params")
        results = [
            Result(text if isinstance(text, str) else None, self._token_ids(text), []) for text in batch
        ]
        return [Request(i, result, each[i], self.tokenizer, self.info) for i, result in enumerate(results)]


def _listed(name: str, items: Any) -> list[Any]:
    items = items.tolist() if hasattr(items, "tolist") else items
    if not isinstance(items, Iterable) or isinstance(items, bytes | Mapping):
        raise Error(f"{name} must be text or a list, and is a {type(items).__name__}")
    return list(items)
