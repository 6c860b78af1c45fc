"""The one request that every chat route translates to."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from expertly.sampling import SamplingParams
from expertly.server.body import refuse
from expertly.server.model import Model
from expertly.server.vllm_fields import GenerationFields
from expertly.server.wire import Json
from expertly.text import Constraint, Turn

THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's and GLM's; DeepSeek's and Kimi's


class Prepared(NamedTuple):
    turn: Turn
    prompt: list[int]
    params: SamplingParams


@dataclass
class Conversation:
    """The first five fields have the form of OpenAI's chat completions, and `Chat.turn` checks them."""

    messages: object
    tools: object = None
    tool_choice: object = None
    parallel_tool_calls: bool = True
    response_format: object = None
    continue_final_message: bool = False
    variables: Json = field(default_factory=dict)  # for the template
    effort: str | None = None
    thinking: bool | None = None  # None leaves it to the effort, and then to the template

    def turn(self, model: Model, constraint: Constraint | None = None, limit: int | None = None) -> Turn:
        switches = {name: self._thinks for name in THINKING_SWITCHES if name not in self.variables}
        wishes = {"reasoning_effort": self.effort, **switches}
        heard = {name: wish for name, wish in wishes.items() if wish is not None and model.chat.reads(name)}
        return model.chat.turn(
            self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format,
            template_variables={**model.settings.template_defaults, **self.variables, **heard},
            constraint=constraint,
            continue_final_message=self.continue_final_message,
            limit=limit,
        )

    def prepare(self, model: Model, fields: GenerationFields, **sampling: Any) -> Prepared:
        """`sampling` adds the route's own arguments to those of `fields`."""
        model.require_name(fields.model)
        own = {name: value for name, value in sampling.items() if value is not None}
        params = model.sampling(**fields.sampling() | own)  # checked before the slow part
        turn = self.turn(model, fields.constraint(), fields.token_limit(model))

        changes: Json = {"keep_token_ids": model.chat.keep_token_ids, "reasoning": turn.reasoning}
        if self._thinks is False and turn.reasoning and not any(map(model.chat.reads, THINKING_SWITCHES)):
            changes["thinking_token_budget"] = 0  # The template has no switch, so the sampler ends it.
        if not params.ignore_eos:
            changes["stop_token_ids"] = [*params.stop_token_ids, *model.llm._admission.turn_ends]
        elif turn.constrained:
            refuse("ignore_eos", "cannot be combined with structured output or enforced tool calls")
        if turn.constrained:
            # Compiled once for all n, as the request is submitted, where slow work takes its turn.
            compiled = cache(lambda: turn.matcher(model.llm._grammar))
            changes["matcher"] = lambda: compiled().fork()
        prompt = fields.truncated(model, turn.prompt_ids, params.max_tokens)
        return Prepared(turn, prompt, replace(params, **changes))

    @property
    def _thinks(self) -> bool | None:
        if self.thinking is None and self.effort is not None:
            return self.effort != "none"
        return self.thinking
