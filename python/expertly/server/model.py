"""What a reply may say about the model: its name, its tokens and the versions of its weights."""

from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expertly.errors import Error
from expertly.llm import LLM
from expertly.sampling import SamplingParams
from expertly.server.body import refuse
from expertly.server.settings import Settings
from expertly.server.wire import Json
from expertly.text import Chat, Tokenizer


class Model:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.llm = llm
        self.settings = settings
        self.name = settings.model_name
        self.labels: dict[int, str] = {}  # that refits gave to their versions

    @property
    def tokenizer(self) -> Tokenizer:
        if self.llm.tokenizer is None:
            raise Error("the model has no tokenizer, so it takes token ids only")
        return self.llm.tokenizer

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer)

    def sampling(self, **given: Any) -> SamplingParams:
        """A request's parameters, under the server's defaults and caps. A None counts as not given."""
        arguments: Json = {"temperature": 1.0, **self.settings.sampling_defaults}
        arguments |= {name: value for name, value in given.items() if value is not None}
        most = self.settings.max_logprobs
        for name in ("logprobs", "prompt_logprobs"):
            if arguments.get(name, 0) > most:
                refuse(name, f"is {arguments[name]}, and may be at most {most}; --max-logprobs raises that")
        return SamplingParams(**arguments)

    def token_bytes(self, token: int, skip_special_tokens: bool = False) -> bytes:
        tokenizer = self.llm.tokenizer
        return tokenizer.token_bytes(token, skip_special_tokens=skip_special_tokens) if tokenizer else b""

    def token_text(self, token: int) -> str:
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
