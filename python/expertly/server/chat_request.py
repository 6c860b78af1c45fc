"""The body of /v1/chat/completions, and its translation."""

from typing import Annotated, Any, Literal

from pydantic import Field

from expertly.server.body import Body, refuse
from expertly.server.conversation import THINKING_SWITCHES, Conversation
from expertly.server.fields import TokenIds
from expertly.server.model import Model
from expertly.server.openai import OpenAiRequest
from expertly.server.wire import Json


class Thinking(Body):
    """As DeepSeek's, GLM's and Kimi's own APIs take it."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class Reasoning(Body):
    """As OpenRouter takes it."""

    HINTS = ("summary",)

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool = False


class TemplateFields(Body):
    """What makes the prompt. `Chat.turn` checks those of type Any, as it does for offline callers."""

    messages: Any = None
    tools: Any = None
    tool_choice: Any = None
    response_format: Any = None
    parallel_tool_calls: bool = True
    documents: Annotated[list[Json], Field(fail_fast=True)] = []
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking | None = None
    enable_thinking: bool | None = None

    def translated(self, model: Model) -> Conversation:
        variables = dict(self.chat_template_kwargs)
        if self.add_generation_prompt is not None:
            if self.add_generation_prompt and self.continue_final_message:
                refuse("continue_final_message", "cannot be combined with add_generation_prompt")
            variables["add_generation_prompt"] = self.add_generation_prompt
        if self.documents:
            if not model.chat.reads("documents"):
                refuse("documents", "is not read by this model's chat template")
            variables["documents"] = self.documents
        switches = self.enable_thinking, self.reasoning.enabled, self._thinking()
        return Conversation(
            self.messages,
            self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            self.response_format,
            self.continue_final_message,
            variables,
            self.reasoning_effort or self.reasoning.effort,
            next((switch for switch in switches if switch is not None), None),
        )

    def _thinking(self) -> bool | None:
        return None if self.thinking is None else self.thinking.type != "disabled"


class ChatRequest(OpenAiRequest, TemplateFields):
    HINTS = ("verbosity", "stream_reasoning")
    NEUTRAL = {
        "modalities": ["text"],
        "functions": [],
        "function_call": "none",
        **dict.fromkeys(("echo", "add_special_tokens", "return_indexer_topk"), False),
        "separate_reasoning": True,
    }

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True
    # SGLang's, which miles sends.
    input_ids: TokenIds | None = None
    return_meta_info: bool = False
    routed_experts_start_len: Annotated[int, Field(ge=0)] = 0

    def sampling(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            refuse("top_logprobs", "needs logprobs to be true")
        if self.return_meta_info and self.stream:
            refuse("return_meta_info", "cannot be combined with stream")
        if self.routed_experts_start_len and not self.return_meta_info:
            refuse("routed_experts_start_len", "needs return_meta_info")
        budget = self.thinking.budget_tokens if self.thinking else self.reasoning.max_tokens
        own = {
            "max_tokens": self.max_completion_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "thinking_token_budget": budget,
        }
        return super().sampling() | {name: value for name, value in own.items() if value is not None}

    def require_effort_heard(self, model: Model, can_reason: bool) -> None:
        """To a model that reasons, an effort is a hint. Any other takes OpenAI's default, or none."""
        heard = can_reason or any(map(model.chat.reads, ("reasoning_effort", *THINKING_SWITCHES)))
        if not heard and self.reasoning_effort not in (None, "none", "medium"):
            refuse("reasoning_effort", "is not read by this model's chat template")
