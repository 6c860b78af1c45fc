"""/v1/completions."""

from typing import ClassVar

from expertly.llm import Prompt
from expertly.outputs import Piece
from expertly.server.exchange import Score, output_scores, prompt_scores
from expertly.server.fields import Fields, take_prompts
from expertly.server.openai import OpenAiExchange, Template
from expertly.server.wire import Json, event
from expertly.text.chat import answer_schema


class Completions(OpenAiExchange):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"
    NEUTRAL: ClassVar[Json] = {"suffix": ""}

    def read(self, fields: Fields, sampling: Json) -> list[Prompt]:
        self._offsets: dict[int, int] = {}  # in the text of each choice that has begun
        self._templates: dict[int, Template] = {}
        self._echo = fields.take("echo", bool, False)
        sampling["max_tokens"] = fields.take("max_tokens", int, 16)
        sampling["json_schema"] = answer_schema(fields.raw("response_format"))
        sampling["logprobs"] = logprobs = fields.take("logprobs", int)
        if self._echo and logprobs is not None:
            if self.prompt_logprobs not in (None, logprobs):
                fields.refuse("prompt_logprobs", f"is {self.prompt_logprobs}, but echo makes it {logprobs}")
            if self.streamed and sampling.get("n", 1) != 1:
                fields.refuse("n", "must be 1 to stream an echo with logprobs")
            sampling["prompt_logprobs"] = logprobs

        self._given, _ = take_prompts(fields, "prompt")
        if not self._given:
            fields.refuse("prompt", "is required")
        special = fields.take("add_special_tokens", bool, True)
        return [self.model.tokenizer.encode(p, special) if isinstance(p, str) else p for p in self._given]

    def events(self, pieces: list[Piece]) -> str:
        events = []
        for piece in pieces:
            index = piece.index * self.sampling.n + piece.choice
            if (template := self._templates.get(index)) and not piece.finish_reason:
                events.append(template.fill(piece.text))
                continue
            events.append(event(self.chunk(self.choice([piece]))))
            if self.plain and not piece.finish_reason:
                self._templates[index] = Template(
                    self.chunk(self.bare_choice(index) | {"text": Template.HOLE})
                )
        return "".join(events)

    def choice(self, pieces: list[Piece]) -> Json:
        choice: Json = self.common(pieces) | {"text": "".join(piece.text for piece in pieces)}
        index, result = choice["index"], self.results[pieces[0].index]
        scores = []
        if index not in self._offsets:
            self._offsets[index] = 0
            if self._echo:
                choice["text"] = self._prompt_text(pieces[0].index) + choice["text"]
                scores = prompt_scores(result)
            if self.with_token_ids:
                choice["prompt_token_ids"] = result.prompt_token_ids
            if self.prompt_logprobs is not None:
                choice["prompt_logprobs"] = self.ranked_prompt(result)
        if self.sampling.logprobs is not None:
            choice["logprobs"] = self._logprobs(index, scores + output_scores(pieces))
        return choice

    def _prompt_text(self, index: int) -> str:
        prompt, tokenizer = self._given[index], self.model.llm.tokenizer
        if isinstance(prompt, str):
            return prompt
        return tokenizer.decode(prompt, self.sampling.skip_special_tokens) if tokenizer else ""

    def _logprobs(self, index: int, scores: list[Score]) -> Json:
        offsets = []
        for score in scores:
            offsets.append(self._offsets[index])
            data = self.model.token_bytes(score.token, self.sampling.skip_special_tokens)
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in data)  # the characters that it starts
        return {
            "tokens": [self.token_name(score.token) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [None if score.logprob is None else self._top(score) for score in scores],
            "text_offset": offsets,
        }

    def _top(self, score: Score) -> Json:
        return {self.token_name(token): p for token, p in (score.top | {score.token: score.logprob}).items()}
