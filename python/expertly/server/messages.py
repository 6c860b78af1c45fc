"""Anthropic's /v1/messages, its count of tokens, and its errors."""

import secrets

from pydantic_core import from_json

from expertly.errors import Error
from expertly.server.blocks import Block, BlockExchange, Events
from expertly.server.messages_request import CountRequest, MessagesRequest
from expertly.server.model import Model
from expertly.server.wire import Json, as_refusal, dumps
from expertly.text import ContextOverflow

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Messages(BlockExchange):
    def __init__(self, model: Model, body: object) -> None:
        request = MessagesRequest.parse(body)
        thinking = request.thinking
        prepared = request.translated().prepare(
            model,
            request,
            max_tokens=request.max_tokens,
            stop=request.stop_sequences + request.stop,
            thinking_token_budget=thinking.budget_tokens if thinking else None,
        )
        reply_id = f"msg_{request.request_id}"
        shows_reasoning = thinking is None or thinking.display != "omitted"
        super().__init__(prepared, (reply_id, request.request_id), request.stream, shows_reasoning)
        self._head = {"id": reply_id, "type": "message", "role": "assistant", "model": model.name}
        self._content: list[Json] = []

    def reply(self) -> Json:
        return self._head | {"content": self._content, **self._ending(), "usage": self._usage()}

    def failure(self, error: Error) -> str:
        return self.frame(error_body(error))

    def began(self) -> Events:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._usage() | {"output_tokens": 0}
        yield {"type": "message_start", "message": self._head | empty | {"usage": usage}}

    def opened(self, block: Block) -> Events:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grew(self, block: Block, text: str) -> Events:
        if block.kind == "text":
            yield _delta(block, type="text_delta", text=text)
        elif block.kind == "reasoning":
            yield _delta(block, type="thinking_delta", thinking=text)
        else:  # Clients raise on arguments that turn out not to be JSON, so these wait for their end.
            yield {"type": "ping"}

    def closed(self, block: Block, cut_off: bool) -> Events:
        self._content.append(content := _content(block))
        if block.kind == "call":
            content["input"] = _input(block.text, cut_off)
            yield _delta(block, type="input_json_delta", partial_json=dumps(content["input"]))
        elif block.kind == "reasoning":  # It proves nothing, but clients drop a block that has none.
            content["signature"] = secrets.token_hex(12)
            yield _delta(block, type="signature_delta", signature=content["signature"])
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Events:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _ending(self) -> Json:
        completion, stop = self.completion, None
        if completion.finish_reason == "abort":
            reason = "pause_turn"  # Sending the reply back continues it.
        elif completion.finish_reason == "length":
            full = len(completion.token_ids) < self.params[0].max_tokens
            reason = "model_context_window_exceeded" if full else "max_tokens"
        elif any(block.kind == "call" for block in self.blocks):
            reason = "tool_use"
        elif isinstance(completion.stop_reason, str):
            reason, stop = "stop_sequence", completion.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """In this API, input_tokens leaves out those that the cache gave."""
        cached = self.completion.cached_tokens
        return {
            "input_tokens": len(self.prompts[0]) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self.completion.token_ids),
        }


def count_tokens(model: Model, body: object) -> Json:
    request = CountRequest.parse(body)
    model.require_name(request.model)
    return {"input_tokens": len(request.translated().turn(model).prompt_ids)}


def error_body(error: Error) -> Json:
    kind = _ERROR_TYPES.get(as_refusal(error).status, "invalid_request_error")
    opening = "prompt is too long: " if isinstance(error, ContextOverflow) else ""  # Clients look for it.
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error!s:.1000}"}}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}


def _delta(block: Block, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _input(arguments: str, cut_off: bool) -> Json:
    """A call's input must be an object, so arguments that are not one come as text inside one."""
    try:
        value = from_json(arguments or "{}", allow_inf_nan=False, allow_partial=cut_off)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"INVALID_JSON": arguments}
