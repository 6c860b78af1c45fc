"""A reply as a row of blocks of reasoning, text and tool calls, which open, grow and close in turn."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from expertly.outputs import Completion, Piece
from expertly.server.body import refuse
from expertly.server.conversation import Prepared
from expertly.server.exchange import Exchange
from expertly.server.wire import Json, event
from expertly.text import Reply

Kind = Literal["reasoning", "text", "call"]
Events = Iterator[Json]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str | None = None
    name: str | None = None
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """A call's is its arguments."""
        return "".join(self.parts)


class BlockExchange(Exchange):
    """What OpenAI's Responses and Anthropic's Messages share. A whole reply is what its events add up to."""

    END = ""

    def __init__(self, prepared: Prepared, names: tuple[str, ...], streamed: bool, reasoning: bool) -> None:
        if prepared.params.n != 1:
            refuse("n", f"is {prepared.params.n}, and this route gives one reply")
        self.prompts, self.params, self.names = [prepared.prompt], [prepared.params], [names]
        self.streamed = streamed
        self.parser = prepared.turn.parser()
        self.blocks: list[Block] = []
        self.reasoning_tokens = 0
        self._shows_reasoning = reasoning
        self._pieces = 0

    @abstractmethod
    def reply(self) -> Json: ...

    @abstractmethod
    def began(self) -> Events: ...

    @abstractmethod
    def opened(self, block: Block) -> Events: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> Events: ...

    @abstractmethod
    def closed(self, block: Block, cut_off: bool) -> Events: ...

    @abstractmethod
    def ended(self) -> Events: ...

    @property
    def completion(self) -> Completion:
        """It may be ahead of the pieces until the last has come."""
        return self.results[0].outputs[0]

    def whole(self, pieces: list[Piece]) -> Json:
        for _ in self._read(pieces):
            pass
        return self.reply()

    def events(self, pieces: list[Piece]) -> str:
        return "".join(map(self.frame, self._read(pieces)))

    def frame(self, value: Json) -> str:
        return f"event: {value['type']}\n{event(value)}"

    def _read(self, pieces: list[Piece]) -> Events:
        for piece in pieces:
            if not self._pieces:
                yield from self.began()
            self._pieces += 1
            if delta := self.parser.push(piece.text, last=piece.finish_reason is not None):
                yield from self._sort(delta)
            if piece.finish_reason:
                if self.blocks:
                    yield from self.closed(self.blocks[-1], cut_off=piece.finish_reason != "stop")
                yield from self.ended()

    def _sort(self, delta: Reply) -> Events:
        calls = delta.tool_calls
        if calls and calls[0].id is None:  # the open call goes on
            yield from self._add("call", calls.pop(0).arguments)
        if delta.reasoning:
            self.reasoning_tokens = min(self._pieces, len(self.completion.token_ids))
            if self._shows_reasoning:
                yield from self._add("reasoning", delta.reasoning)
        yield from self._add("text", delta.content)
        for call in calls:
            yield from self._open(Block("call", len(self.blocks), call.id, call.name))
            yield from self._add("call", call.arguments)

    def _add(self, kind: Kind, text: str) -> Events:
        if text:
            if not self.blocks or self.blocks[-1].kind != kind:
                yield from self._open(Block(kind, len(self.blocks)))
            self.blocks[-1].parts.append(text)
            yield from self.grew(self.blocks[-1], text)

    def _open(self, block: Block) -> Events:
        if self.blocks:
            yield from self.closed(self.blocks[-1], cut_off=False)
        self.blocks.append(block)
        yield from self.opened(block)
