"""The body of /v1/responses, and its translation."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from expertly.server.body import Body, Echoed, must_be, text_as
from expertly.server.conversation import Conversation
from expertly.server.vllm_fields import GenerationFields
from expertly.server.wire import Json

_NOT_STORED = (
    "cannot be used, since this server stores no conversations: send the whole conversation in input, "
    "with the output items of the earlier responses"
)


class Text(Echoed):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class Refused(Echoed):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Part = Annotated[Text | Refused, Field(discriminator="type")]
_Parts = Annotated[list[_Part], Field(fail_fast=True), text_as("text", type="input_text")]


def _joined(parts: list[Text | Refused]) -> str:
    return "\n".join(part.text for part in parts)


class Message(Echoed):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class Reasoning(Echoed):
    type: Literal["reasoning"]
    content: _Parts = []
    summary: _Parts = []


class Call(Echoed):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""


class CallOutput(Echoed):
    type: Literal["function_call_output"]
    call_id: str
    output: _Parts


def _with_type(item: object) -> object:
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")
    if kind == "item_reference":
        raise ValueError(f"is a reference to an item, which {_NOT_STORED}")
    return item | {"type": kind}


_Item = Annotated[
    Message | Reasoning | Call | CallOutput, Field(discriminator="type"), BeforeValidator(_with_type)
]


class Function(Body):
    HINTS = ("defer_loading", "output_schema")
    NEUTRAL = {"allowed_callers": ["direct"]}

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Namespace(Body):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Annotated[list[Function], Field(fail_fast=True)]


class NamedChoice(Body):
    type: Literal["function"]
    name: str

    def for_chat(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedChoice], Field(fail_fast=True)]

    def for_chat(self) -> Json:
        tools = [tool.for_chat() for tool in self.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None


class TextOptions(Body):
    HINTS = ("verbosity",)

    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")


class ReasoningOptions(Body):
    HINTS = ("summary", "generate_summary", "context")
    NEUTRAL = {"mode": "standard"}

    effort: str | None = None


class ResponsesRequest(GenerationFields):
    # max_tool_calls counts only the calls of built-in tools.
    HINTS = ("stream_options", "max_tool_calls", "client_metadata", "storage_routing")
    NEUTRAL = {"background": False, "truncation": "disabled", "top_logprobs": 0, "context_management": []}

    previous_response_id: object = None
    conversation: object = None
    input: Annotated[list[_Item], Field(fail_fast=True), text_as("content", role="user")]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Annotated[
        list[Annotated[Function | Namespace, Field(discriminator="type")]], Field(fail_fast=True)
    ] = []
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedChoice | AllowedTools,
        must_be("'none', 'auto', 'required', a function or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Annotated[list[str], Field(fail_fast=True)] = []
    include_reasoning: bool = True
    chat_template_kwargs: Json = {}
    metadata: Json | None = None

    @field_validator("previous_response_id", "conversation")
    @classmethod
    def _nothing_is_stored(cls, _: object) -> None:
        raise ValueError(_NOT_STORED)

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        """The other values ask about things that no reply here has."""
        if "message.output_text.logprobs" in include:
            raise ValueError("asks for log-probabilities, which /v1/chat/completions gives")
        return include

    def translated(self) -> Conversation:
        choice, form = self.tool_choice, self.text.format
        schema = {"json_schema": {"schema": form.json_schema}} if isinstance(form, SchemaFormat) else {}
        return Conversation(
            self._messages(),
            [_for_chat(function, namespace) for function, namespace in self._functions()],
            choice if isinstance(choice, str) else choice.for_chat(),
            self.parallel_tool_calls,
            {"type": form.type, **schema},
            variables=self.chat_template_kwargs,
            effort=self.reasoning.effort,
        )

    def namespaced(self) -> dict[str, Json]:
        """What a call says for each function in a namespace, by the name that the model sees."""
        return {
            _full_name(function.name, namespace.name): {"name": function.name, "namespace": namespace.name}
            for function, namespace in self._functions()
            if namespace
        }

    def _functions(self) -> Iterator[tuple[Function, Namespace | None]]:
        for tool in self.tools:
            yield from [(tool, None)] if isinstance(tool, Function) else ((f, tool) for f in tool.tools)

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if isinstance(item, CallOutput):
                result = {"tool_call_id": item.call_id, "content": _joined(item.output)}
                messages.append({"role": "tool", **result})
            elif isinstance(item, Message) and item.role != "assistant":
                messages.append({"role": item.role, "content": _joined(item.content)})
            else:  # One turn of the model is a run of items.
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                _add_to_turn(messages[-1], item)
        return messages


def _add_to_turn(turn: Json, item: Message | Reasoning | Call) -> None:
    if isinstance(item, Call):
        function = {"name": _full_name(item.name, item.namespace), "arguments": item.arguments}
        turn.setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
    elif isinstance(item, Message):
        turn["content"] = [*turn["content"], *({"type": "text", "text": part.text} for part in item.content)]
    elif text := _joined(item.content or item.summary):
        turn["reasoning_content"] = "\n".join(filter(None, [turn.get("reasoning_content"), text]))


def _for_chat(function: Function, namespace: Namespace | None) -> Json:
    given: dict[str, Any] = function.model_dump(exclude={"type"}, exclude_none=True)
    if namespace:
        given["name"] = _full_name(function.name, namespace.name)
        given["description"] = "\n\n".join(filter(None, [namespace.description, function.description]))
    return {"type": "function", "function": given}


def _full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name
