"""/v1/chat/completions."""

from typing import ClassVar

from expertly.llm import Prompt
from expertly.outputs import Piece
from expertly.server.exchange import output_scores
from expertly.server.fields import Fields
from expertly.server.openai import OpenAiExchange, Template
from expertly.server.wire import Json, event
from expertly.text import Reply, ReplyParser, ToolCall


class ChatCompletions(OpenAiExchange):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"
    NEUTRAL: ClassVar[Json] = {
        "modalities": ["text"],
        "verbosity": "medium",
        "echo": False,
        "continue_final_message": False,
        "add_special_tokens": False,
        "include_reasoning": True,
    }

    def read(self, fields: Fields, sampling: Json) -> list[Prompt]:
        llm, chat = self.model.llm, self.model.chat
        self._parsers: dict[int, ReplyParser] = {}
        self._templates: dict[int, Template] = {}
        self._turn = turn = chat.turn(
            fields.raw("messages"),
            tools=fields.raw("tools"),
            tool_choice=fields.raw("tool_choice"),
            parallel_tool_calls=fields.take("parallel_tool_calls", bool, True),
            response_format=fields.raw("response_format"),
            template_variables=self._template_variables(fields),
        )
        max_tokens = fields.take("max_tokens", int, llm.max_context)
        sampling["max_tokens"] = fields.take("max_completion_tokens", int, max_tokens)
        top = fields.take("top_logprobs", int, 0)
        if fields.take("logprobs", bool):
            sampling["logprobs"] = top
        elif top:
            fields.refuse("top_logprobs", "needs logprobs to be true")

        sampling["keep_token_ids"] = chat.keep_token_ids
        if not sampling.get("ignore_eos"):
            sampling["stop_token_ids"] += chat.stop_token_ids
        elif turn.constrained:
            fields.refuse("ignore_eos", "cannot be combined with a response_format or enforced tool calls")
        if turn.constrained:
            sampling["matcher"] = lambda: turn.matcher(llm._grammar)
        return [turn.prompt_ids]

    def _template_variables(self, fields: Fields) -> Json:
        variables = fields.take("chat_template_kwargs", dict, {})
        if (opening := fields.take("add_generation_prompt", bool)) is not None:
            variables["add_generation_prompt"] = opening
        if (effort := fields.take("reasoning_effort", str)) is not None:
            if not any("reasoning_effort" in text for text in self.model.tokenizer.chat_templates.values()):
                fields.refuse("reasoning_effort", "is not read by this model's chat template")
            variables["reasoning_effort"] = effort
        return variables

    def whole(self, pieces: list[Piece]) -> Json:
        return super().whole(pieces) | self._about_prompt()

    def events(self, pieces: list[Piece]) -> str:
        events = []
        for piece in pieces:
            if piece.choice not in self._parsers:
                events.append(self._open(piece.choice))
            delta = self._parsers[piece.choice].push(piece.text, last=piece.finish_reason is not None)
            if not self.plain or piece.finish_reason or delta.tool_calls or delta.reasoning:
                events.append(event(self.chunk(self._choice([piece], delta))))
            elif delta.content:
                events.append(self._templates[piece.choice].fill(delta.content))
        return "".join(events)

    def _open(self, index: int) -> str:
        self._parsers[index] = self._turn.parser()
        choice = self.bare_choice(index)
        self._templates[index] = Template(self.chunk(choice | {"delta": {"content": Template.HOLE}}))
        return event(
            self.chunk(choice | {"delta": {"role": "assistant", "content": ""}}) | self._about_prompt()
        )

    def choice(self, pieces: list[Piece]) -> Json:
        parser = self._parsers[pieces[0].choice] = self._turn.parser()
        return self._choice(pieces, parser.push("".join(piece.text for piece in pieces), last=True))

    def _choice(self, pieces: list[Piece], reply: Reply) -> Json:
        choice = self.common(pieces)
        said: Json = {"content": reply.content} if reply.content else {}
        if reply.reasoning:  # Clients know it by one name or the other.
            said["reasoning_content"] = said["reasoning"] = reply.reasoning
        if reply.tool_calls:
            said["tool_calls"] = [self._call(call) for call in reply.tool_calls]
        if self.streamed:
            choice["delta"] = said
        else:
            choice["message"] = {"role": "assistant", "content": None if reply.tool_calls else ""} | said
        if choice["finish_reason"] == "stop" and self._parsers[choice["index"]].called:
            choice["finish_reason"] = "tool_calls"
        if self.sampling.logprobs is not None:
            content = [
                self._scored(token, logprob) | {"top_logprobs": [self._scored(*each) for each in top.items()]}
                for token, logprob, top in output_scores(pieces)
            ]
            choice["logprobs"] = {"content": content}
        return choice

    def _call(self, call: ToolCall) -> Json:
        place = {"index": call.index} if self.streamed else {}
        function = {"arguments": call.arguments}
        if call.id is None:
            return {**place, "function": function}
        return {**place, "id": call.id, "type": "function", "function": {"name": call.name, **function}}

    def _scored(self, token: int, logprob: float | None) -> Json:
        return {
            "token": self.token_name(token),
            "logprob": logprob,
            "bytes": [*self.model.token_bytes(token)],
        }

    def _about_prompt(self) -> Json:
        about: Json = {"prompt_token_ids": self._turn.prompt_ids} if self.with_token_ids else {}
        if self.prompt_logprobs is not None:
            about["prompt_logprobs"] = self.ranked_prompt(self.results[0])
        return about
