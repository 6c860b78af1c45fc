"""/v1/completions."""

from typing import Any, NamedTuple

from expertly.outputs import Piece
from expertly.server.body import refuse
from expertly.server.exchange import Score, output_scores, prompt_scores
from expertly.server.fields import OneOrMorePrompts
from expertly.server.model import Model
from expertly.server.offsets import Cursor, locate, spell
from expertly.server.openai import OpenAiExchange, OpenAiRequest, Template
from expertly.server.wire import Json, event, large_event
from expertly.text.chat import answer_schema


class CompletionRequest(OpenAiRequest):
    NEUTRAL = {"suffix": ""}

    prompt: OneOrMorePrompts
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True
    response_format: Any = None

    def sampling(self) -> Json:
        sampling = super().sampling() | (constraint := self.constraint_arguments())
        sampling["logprobs"] = self.logprobs
        if (schema := answer_schema(self.response_format)) is not None:
            if constraint:
                refuse("response_format", "cannot be combined with structured_outputs or its guided_* forms")
            sampling["json_schema"] = schema
        if self.echo and self.logprobs is not None:
            if (asked := self.prompt_logprobs) not in (None, self.logprobs):
                refuse("prompt_logprobs", f"is {asked}, but echo makes it {self.logprobs}")
            if self.stream and self.n not in (None, 1):
                refuse("n", "must be 1 to stream an echo with logprobs")
            sampling["prompt_logprobs"] = self.logprobs
        return sampling


class Echo(NamedTuple):
    text: str
    logprobs: dict[str, list[Any]]


class Completions(OpenAiExchange):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    request: CompletionRequest

    def __init__(self, model: Model, body: object) -> None:
        request = CompletionRequest.parse(body)
        model.require_name(request.model)
        sampling = request.sampling()
        if request.max_tokens is None:
            sampling["max_tokens"] = model.settings.sampling_defaults.get("max_tokens", 16)
        params = model.sampling(**sampling)
        model.require_completions(params.n * len(request.prompt.each))

        prompts = []
        for prompt in request.prompt.each:
            if isinstance(prompt, str):
                limit = request.token_limit(model)
                prompt = model.tokenizer.encode(prompt, request.add_special_tokens, limit=limit)
            prompts.append(request.truncated(model, list(prompt), params.max_tokens))
        super().__init__(model, request, prompts, params)
        self._cursors: dict[int, Cursor] = {}  # of each choice that has begun
        self._templates: dict[int, Template] = {}
        self._echoes: dict[int, Echo] = {}  # the latest only, since a prompt's choices come together

    def events(self, pieces: list[Piece]) -> str:
        events = []
        for piece in pieces:
            index = piece.index * self.sampling.n + piece.choice
            if (template := self._templates.get(index)) and not piece.finish_reason:
                events.append(template.fill(piece.text))
                continue
            encode = large_event if self.request.echo and index not in self._cursors else event
            events.append(encode(self.chunk(self.choice([piece]))))
            if self.plain and not piece.finish_reason:
                self._templates[index] = Template(
                    self.chunk(self.bare_choice(index) | {"text": Template.HOLE})
                )
        return "".join(events)

    def choice(self, pieces: list[Piece]) -> Json:
        choice, echo = self.common(pieces), Echo("", {})
        index, result = choice["index"], self.results[pieces[0].index]
        if index not in self._cursors:
            echo = self._echo(pieces[0].index) if self.request.echo else echo
            tokenizer, skip = self.model.llm.tokenizer, self.sampling.skip_special_tokens
            self._cursors[index] = Cursor(tokenizer, skip, after=result.prompt_token_ids, at=len(echo.text))
            if self.request.return_token_ids:
                choice["prompt_token_ids"] = result.prompt_token_ids
            if self.request.prompt_logprobs is not None:
                choice["prompt_logprobs"] = self.ranked_prompt(result)
        choice["text"] = echo.text + "".join(piece.text for piece in pieces)
        if self.sampling.logprobs is not None:
            scores = output_scores(pieces)
            own = self._logprobs(scores, [self._cursors[index].push(score.token) for score in scores])
            choice["logprobs"] = {name: echo.logprobs.get(name, []) + column for name, column in own.items()}
        return choice

    def _echo(self, index: int) -> Echo:
        if index not in self._echoes:
            self._echoes = {index: self._make_echo(index)}
        return self._echoes[index]

    def _make_echo(self, index: int) -> Echo:
        given, result = self.request.prompt.each[index], self.results[index]
        ids, scored = result.prompt_token_ids, self.sampling.logprobs is not None
        if not isinstance(given, str) or self.request.truncate_prompt_tokens is not None:
            text, offsets = spell(self.model.llm.tokenizer, ids, self.sampling.skip_special_tokens)
        else:
            text, offsets = locate(self.model.tokenizer, given, ids) if scored else (given, [])
        return Echo(text, self._logprobs(prompt_scores(result), offsets) if scored else {})

    def _logprobs(self, scores: list[Score], offsets: list[int]) -> dict[str, list[Any]]:
        return {
            "tokens": [self.token_name(score.token) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [None if score.logprob is None else self._top(score) for score in scores],
            "text_offset": offsets,
        }

    def _top(self, score: Score) -> Json:
        return {self.token_name(token): p for token, p in (score.top | {score.token: score.logprob}).items()}
