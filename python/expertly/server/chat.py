"""/v1/chat/completions."""

import base64

from expertly.outputs import Piece
from expertly.server.chat_request import ChatRequest
from expertly.server.exchange import output_scores
from expertly.server.model import Model
from expertly.server.openai import OpenAiExchange, Template
from expertly.server.wire import Json, event
from expertly.text import Reply, ReplyParser, ToolCall


class ChatCompletions(OpenAiExchange):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    request: ChatRequest

    def __init__(self, model: Model, body: object) -> None:
        request = ChatRequest.parse(body)
        self._turn, prompt, params = request.translated(model).prepare(model, request)
        request.require_effort_heard(model, can_reason=self._turn.reasoning is not None)
        if request.input_ids is not None:
            prompt = request.truncated(model, request.input_ids, params.max_tokens)
        super().__init__(model, request, [prompt], params)
        self._shows_reasoning = request.include_reasoning and not request.reasoning.exclude
        self._parsers: dict[int, ReplyParser] = {}
        self._templates: dict[int, tuple[Template, Template]] = {}  # for content, and for reasoning

    def whole(self, pieces: list[Piece]) -> Json:
        return super().whole(pieces) | self._about_prompt()

    def events(self, pieces: list[Piece]) -> str:
        events = []
        for piece in pieces:
            if piece.choice not in self._parsers:
                events.append(self._open(piece.choice))
            delta = self._parse(piece.choice, piece.text, last=piece.finish_reason is not None)
            content, reasoning = self._templates[piece.choice]
            if not self.plain or piece.finish_reason or delta.tool_calls:
                events.append(event(self.chunk(self._choice([piece], delta))))
                continue
            if delta.reasoning:
                events.append(reasoning.fill(delta.reasoning))
            if delta.content:
                events.append(content.fill(delta.content))
        return "".join(events)

    def choice(self, pieces: list[Piece]) -> Json:
        index = pieces[0].choice
        self._parsers[index] = self._turn.parser()
        choice = self._choice(pieces, self._parse(index, "".join(piece.text for piece in pieces), last=True))
        if self.request.return_meta_info:
            choice["message"]["content"] = choice["message"]["content"] or ""  # miles refuses a null
            choice["meta_info"] = self._meta_info(pieces)
        return choice

    def _open(self, index: int) -> str:
        def chunk(delta: Json) -> Json:
            return self.chunk(self.bare_choice(index) | {"delta": delta})

        self._parsers[index] = self._turn.parser()
        self._templates[index] = (
            Template(chunk(self._said(Reply(content=Template.HOLE)))),
            Template(chunk(self._said(Reply(reasoning=Template.HOLE)))),
        )
        return event(chunk({"role": "assistant", "content": ""}) | self._about_prompt())

    def _parse(self, index: int, text: str, last: bool) -> Reply:
        delta = self._parsers[index].push(text, last)
        if not self._shows_reasoning:
            delta.reasoning = ""
        return delta

    def _choice(self, pieces: list[Piece], reply: Reply) -> Json:
        choice, said = self.common(pieces), self._said(reply)
        if self.streamed:
            choice["delta"] = said
        else:
            choice["message"] = {"role": "assistant", "content": None if reply.tool_calls else ""} | said
        if choice["finish_reason"] == "stop" and self._parsers[choice["index"]].calls_whole:
            choice["finish_reason"] = "tool_calls"
        if self.sampling.logprobs is not None:
            content = [
                self._scored(token, logprob) | {"top_logprobs": [self._scored(*each) for each in top.items()]}
                for token, logprob, top in output_scores(pieces)
            ]
            choice["logprobs"] = {"content": content}
        return choice

    def _said(self, reply: Reply) -> Json:
        said: Json = {"content": reply.content} if reply.content else {}
        if reply.reasoning:  # Clients know it by one name or the other.
            said["reasoning_content"] = said["reasoning"] = reply.reasoning
        if reply.tool_calls:
            said["tool_calls"] = [self._call(call) for call in reply.tool_calls]
        return said

    def _call(self, call: ToolCall) -> Json:
        place = {"index": call.index} if self.streamed else {}
        function = {"arguments": call.arguments}
        if call.id is None:
            return {**place, "function": function}
        return {**place, "id": call.id, "type": "function", "function": {"name": call.name, **function}}

    def _scored(self, token: int, logprob: float | None) -> Json:
        return {"token": self.token_name(token), "logprob": logprob, "bytes": self.model.token_numbers(token)}

    def _about_prompt(self) -> Json:
        about: Json = {"prompt_token_ids": self.prompts[0]} if self.request.return_token_ids else {}
        if self.request.prompt_logprobs is not None:
            about["prompt_logprobs"] = self.ranked_prompt(self.results[0])
        return about

    def _meta_info(self, pieces: list[Piece]) -> Json:
        """What SGLang's /generate would say of the completion."""
        completion = self.results[0].outputs[pieces[0].choice]
        spans = self.model.spans(completion.weight_versions)
        meta: Json = {
            "finish_reason": {"type": completion.finish_reason},
            "prompt_tokens": len(self.prompts[0]),
            "completion_tokens": len(completion.token_ids),
            "cached_tokens": completion.cached_tokens,
            "weight_version": spans[-1]["version"],
            "weight_versions": spans,
        }
        if self.request.logprobs:
            meta["output_token_logprobs"] = [
                (each.logprob, each.token, None) for each in output_scores(pieces)
            ]
        if completion.experts is not None and len(completion.experts):
            experts = completion.experts[self.request.routed_experts_start_len :]
            meta["routed_experts"] = base64.b64encode(self.model.with_dense_layers(experts).data).decode()
        return meta
