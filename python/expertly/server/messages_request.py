"""The body of Anthropic's /v1/messages, and its translation."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from expertly.server.body import Body, Echoed, Neutral, refuse, text_as
from expertly.server.conversation import Conversation
from expertly.server.fields import Stops
from expertly.server.vllm_fields import GenerationFields
from expertly.server.wire import Json

# Claude Code opens its system prompt with this. It varies, and so would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


class Text(Echoed):
    type: Literal["text"]
    text: str


_Texts = Annotated[list[Text], Field(fail_fast=True), text_as("text", type="text")]


class Thinking(Echoed):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Echoed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(Echoed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts = []
    is_error: bool = False


_Block = Annotated[Text | Thinking | ToolUse | ToolResult, Field(discriminator="type")]


class Message(Echoed):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], Field(fail_fast=True), text_as("text", type="text")]

    def for_chat(self) -> Iterator[Json]:
        """Each result of a tool is a message of its own, ahead of the rest."""
        results = [block for block in self.content if isinstance(block, ToolResult)]
        for result in results:
            text = ("Error: " if result.is_error else "") + _joined(result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
        if results and len(results) == len(self.content):
            return
        thoughts = [block.thinking for block in self.content if isinstance(block, Thinking)]
        yield {
            "role": self.role,
            "content": _joined([block for block in self.content if isinstance(block, Text)]),
            "reasoning_content": "\n".join(filter(None, thoughts)) or None,
            "tool_calls": [
                {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                for block in self.content
                if isinstance(block, ToolUse)
            ],
        }


class Tool(Body):
    HINTS = ("cache_control", "defer_loading", "eager_input_streaming", "input_examples")
    NEUTRAL = {"allowed_callers": ["direct"]}

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None

    def for_chat(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return {"type": "function", "function": function | {"strict": self.strict}}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> object:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            refuse("tool_choice.name", "is required")
        return {"type": "function", "function": {"name": self.name}}


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class CountRequest(GenerationFields):
    # context_management lets a server drop old turns, and none has to.
    HINTS = ("cache_control", "context_management", "diagnostics", "inference_geo", "speed")
    NEUTRAL: ClassVar[Neutral] = {"mcp_servers": []}

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    system: _Texts = []
    tools: Annotated[list[Tool], Field(fail_fast=True)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format
    stop_sequences: Stops = []
    max_tokens: int | None = None
    chat_template_kwargs: Json = {}

    def translated(self) -> Conversation:
        system = _joined([block for block in self.system if not block.text.startswith(_BILLING_HEADER)])
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += [each for message in self.messages for each in message.for_chat()]
        last, form = messages[-1], self.output_config.format or self.output_format
        return Conversation(
            messages,
            [tool.for_chat() for tool in self.tools],
            self.tool_choice.for_chat(),
            not self.tool_choice.disable_parallel_tool_use,
            form and {"type": "json_schema", "json_schema": {"schema": form.json_schema}},
            # In this API, a last message from the assistant is the start of its reply.
            continue_final_message=last["role"] == "assistant" and not last["tool_calls"],
            variables=self.chat_template_kwargs,
            effort=self.output_config.effort,
            thinking=None if self.thinking is None else self.thinking.type != "disabled",
        )


class MessagesRequest(CountRequest):
    max_tokens: int


def _joined(blocks: list[Text]) -> str:
    return "\n".join(block.text for block in blocks)
