"""What each generating route provides, and the views of a completion that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from expertly.errors import Error
from expertly.llm import Prompt
from expertly.outputs import Piece, Result
from expertly.sampling import SamplingParams
from expertly.server.model import Model
from expertly.server.wire import error_body, event


class Exchange(ABC):
    """One request and its reply. It is made off the event loop, so it may tokenise."""

    END: ClassVar[str] = "data: [DONE]\n\n"  # of every stream

    prompts: list[Prompt]
    params: list[SamplingParams]  # for each prompt
    names: list[tuple[str, ...]]  # likewise: the ids that abort it
    streamed: bool
    results: list[Result]  # set once the engine has the prompts

    @abstractmethod
    def whole(self, pieces: list[Piece]) -> object:
        """The reply that is not streamed, for `wire.encode`."""

    @abstractmethod
    def events(self, pieces: list[Piece]) -> str:
        """The server-sent events for some more pieces."""

    def closing(self) -> str:
        """The events that follow the last piece's."""
        return ""

    def failure(self, error: Error) -> str:
        """The events that end a stream which failed."""
        return event(error_body(error))


Route = Callable[[Model, Any], Exchange]  # from the body's JSON


def by_completion(pieces: list[Piece]) -> list[list[Piece]]:
    groups: dict[tuple[int, int], list[Piece]] = {}
    for piece in pieces:
        groups.setdefault((piece.index, piece.choice), []).append(piece)
    return [groups[place] for place in sorted(groups)]


class Score(NamedTuple):
    token: int
    logprob: float | None
    top: dict[int, float]  # the likeliest first


def output_scores(pieces: list[Piece]) -> list[Score]:
    return [Score(p.token_id, p.logprob, p.top_logprobs or {}) for p in pieces if p.token_id is not None]


def prompt_scores(result: Result) -> list[Score]:
    nothing = [None] * len(result.prompt_token_ids)
    columns = (
        result.prompt_token_ids,
        result.prompt_logprobs or nothing,
        result.prompt_top_logprobs or nothing,
    )
    return [Score(token, logprob, top or {}) for token, logprob, top in zip(*columns, strict=True)]
