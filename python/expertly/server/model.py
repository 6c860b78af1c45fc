"""The model as requests meet it: its names, its limits, its tokens and the versions of its weights."""

import secrets
import warnings
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expertly.errors import Error
from expertly.llm import LLM
from expertly.sampling import SamplingParams
from expertly.server.body import refuse
from expertly.server.settings import MAX_COMPLETIONS, Settings
from expertly.server.wire import Json, Refusal
from expertly.text import Chat, Tokenizer


class Model:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.llm = llm
        self.settings = settings
        self.name = settings.model_name
        self.names = list(dict.fromkeys([self.name, *settings.aliases]))
        self.labels: dict[int, str] = {}  # that refits gave to their versions
        self.token_text = lru_cache(1 << 18)(self._token_text)
        # A tuple of numbers, unlike a list, gives the garbage collector nothing to follow.
        self.token_numbers = lru_cache(1 << 18)(lambda token: tuple(self.token_bytes(token)))
        self._warned_of_raw = False

    @property
    def tokenizer(self) -> Tokenizer:
        if self.llm.tokenizer is None:
            raise Error("the model has no tokenizer, so it takes token ids only")
        return self.llm.tokenizer

    @property
    def chat(self) -> Chat:
        return self.llm._chat

    def require_name(self, name: str) -> None:
        """A request that names no model means this one."""
        if name and name not in self.names:
            message = f"the model {name!r:.200} is not here: this server has {self.name!r}"
            raise Refusal(message, 404, "model", "model_not_found")

    def require_completions(self, count: int) -> None:
        if count > (most := min(MAX_COMPLETIONS, self.settings.max_queue)):
            raise Error(f"the request asks for {count} completions, and may ask for {most}")

    def require_tokens(self, name: str, ids: list[int]) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.llm.info.vocab_size:
                refuse(name, f"has {token}, and token ids are 0 to {self.llm.info.vocab_size - 1}")

    def sampling(self, **given: Any) -> SamplingParams:
        """A request's parameters, under the server's defaults and caps. A None counts as not given."""
        settings = self.settings
        arguments: Json = {"temperature": 1.0, "max_tokens": self.llm.max_context}
        for more in (settings.sampling_defaults, {"logprobs_mode": settings.logprobs_mode}, given):
            arguments |= {name: value for name, value in more.items() if value is not None}
        if (n := arguments.get("n", 1)) > settings.max_n:
            refuse("n", f"is {n}, and may be at most {settings.max_n}")
        for name in ("logprobs", "prompt_logprobs"):
            if (count := arguments.get(name, 0)) > settings.max_logprobs >= 0:
                refuse(name, f"is {count}, and may be at most {settings.max_logprobs}: see --max-logprobs")
        if not settings.prefix_caching:
            arguments["cache_salt"] = secrets.token_hex(16)
        params = SamplingParams(**arguments, max_logprobs=settings.max_logprobs)
        if "logprobs_mode" not in arguments and params.logprobs is not None:
            self._warn_of_raw(params.temperature)
        return params

    def _warn_of_raw(self, temperature: float) -> None:
        if temperature not in (0, 1) and not self._warned_of_raw:
            self._warned_of_raw = True
            warnings.warn(
                f"log-probabilities were asked for at temperature {temperature:g}, and are the raw ones from "
                "before it; trainers mostly expect --logprobs-mode processed, and raw ends this warning",
                stacklevel=1,
            )

    def token_bytes(self, token: int) -> bytes:
        tokenizer = self.llm.tokenizer
        return tokenizer.token_bytes(token, skip_special_tokens=False) if tokenizer else b""

    def _token_text(self, token: int) -> str:
        """Tokens that are no text by themselves still get names of their own."""
        data = self.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def with_dense_layers(self, experts: NDArray[np.int32]) -> NDArray[np.int32]:
        """Trainers that replay routing expect a row for every layer. A dense layer's is zero."""
        padded = np.zeros((len(experts), self.llm.info.layers, experts.shape[2]), np.int32)
        padded[:, self.llm.info.moe_layer_ids] = experts
        return padded

    def label(self, version: int | None = None) -> str:
        version = self.llm.weight_version if version is None else version
        return self.labels.get(version, str(version))

    def spans(self, versions: Iterable[int]) -> list[Json]:
        """Which weights made which of a completion's tokens."""
        spans: list[Json] = []
        end = 0
        for version, run in groupby(versions):
            start, end = end, end + len(list(run))
            if spans and spans[-1]["version"] == self.label(version):
                spans[-1]["end"] = end
            else:
                spans.append({"version": self.label(version), "start": start, "end": end})
        return spans or [{"version": self.label(), "start": 0, "end": 0}]
