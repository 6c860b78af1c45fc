"""/v1/responses."""

import secrets
import time
from itertools import count

from expertly.errors import Error
from expertly.server.blocks import Block, BlockExchange, Events
from expertly.server.model import Model
from expertly.server.responses_request import ResponsesRequest
from expertly.server.wire import Json, error_body

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_REPEATED = {  # from the request, in the reply
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("reasoning", "text", "tool_choice", "tools"),
}


class Responses(BlockExchange):
    def __init__(self, model: Model, body: object) -> None:
        request = ResponsesRequest.parse(body)
        prepared = request.translated().prepare(model, request, max_tokens=request.max_output_tokens)
        reply_id = f"resp_{request.request_id}"
        super().__init__(prepared, (reply_id, request.request_id), request.stream, request.include_reasoning)
        self._namespaced = request.namespaced()
        self._sequence = count()
        self._place: Json = {}  # of the open block, as its events give it
        self._response: Json = {
            "id": reply_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
            "temperature": prepared.params.temperature,
            "top_p": prepared.params.top_p,
            **request.model_dump(include=_REPEATED, by_alias=True),
        }

    def reply(self) -> Json:
        return self._response

    def frame(self, value: Json) -> str:
        value["sequence_number"] = next(self._sequence)
        return super().frame(value)

    def failure(self, error: Error) -> str:
        said = error_body(error)["error"]
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": said["message"]}}
        events: list[Json] = [
            said | {"type": "error", "error": said},  # The client raises only for the nested one.
            {"type": "response.failed", "response": self._response},
        ]
        return "".join(map(self.frame, events))

    def began(self) -> Events:
        yield {"type": "response.created", "response": self._response}
        yield {"type": "response.in_progress", "response": self._response}

    def opened(self, block: Block) -> Events:
        item_id = f"{_ID_PREFIXES[block.kind]}_{secrets.token_hex(12)}"
        self._place = {"item_id": item_id, "output_index": block.index}
        item = self._item(block, "in_progress")
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            self._place["content_index"] = 0
            yield {"type": "response.content_part.added", **self._place, "part": _part(block)}

    def grew(self, block: Block, text: str) -> Events:
        yield {"type": f"{_EVENTS[block.kind]}.delta", **self._place, "delta": text, **_logprobs(block)}

    def closed(self, block: Block, cut_off: bool) -> Events:
        item = self._item(block, "incomplete" if cut_off else "completed")
        self._response["output"].append(item)
        done = {"type": f"{_EVENTS[block.kind]}.done", **self._place}
        if block.kind == "call":
            yield done | {"name": item["name"], "arguments": block.text}
        else:
            yield done | {"text": block.text, **_logprobs(block)}
            yield {"type": "response.content_part.done", **self._place, "part": _part(block)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def ended(self) -> Events:
        completion, prompt = self.completion, len(self.prompts[0])
        status = "completed" if completion.finish_reason == "stop" else "incomplete"
        if completion.finish_reason == "length":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._response["status"] = status
        self._response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(completion.token_ids),
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": prompt + len(completion.token_ids),
        }
        yield {"type": f"response.{status}", "response": self._response}

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._place["item_id"], "status": status}
        if block.kind == "call":
            name = self._namespaced.get(block.name or "", {"name": block.name})
            return item | {"type": "function_call", "call_id": block.call_id, **name, "arguments": block.text}
        item["content"] = [_part(block)] if block.parts else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _logprobs(block: Block) -> Json:
    """The events of text must have the field."""
    return {"logprobs": []} if block.kind == "text" else {}
