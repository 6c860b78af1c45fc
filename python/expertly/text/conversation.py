"""What a chat template is given: checks on it, and a last message that is left open."""

import secrets
from collections.abc import Mapping
from typing import Any

from expertly.errors import Error

# Options of transformers' `apply_chat_template`, each with the values at which it asks for nothing new.
# As variables of a template, they would do nothing.
_OTHER_OPTIONS: dict[str, tuple[object, ...]] = {
    "tokenize": (True,),
    **dict.fromkeys(("padding", "truncation", "return_dict", "return_assistant_tokens_mask"), (False, None)),
    **dict.fromkeys(("max_length", "return_tensors", "tokenizer_kwargs", "chat_template"), (None,)),
}
_MEDIA = [
    kind
    for medium in ("image", "video", "audio", "file")
    for kind in (medium, f"{medium}_url", f"input_{medium}")
]


def check_conversation(messages: object, tools: object) -> None:
    """Jinja reads a missing field as empty, so a malformed conversation would render without complaint."""
    if not isinstance(messages, list | tuple) or not messages:
        raise Error(f"messages must be a list of at least one message, not {messages!r:.80}")
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise Error(f"messages[{i}] must be a dict with a 'role', not {message!r:.80}")
        calls = message.get("tool_calls") or ()
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise Error(f"messages[{i}].tool_calls must be a list of dicts, not {calls!r:.80}")
        if message.get("images"):  # as Ollama's clients send them
            raise Error(f"messages[{i}] has images, and the model takes only text")
        content = message.get("content")
        for j, part in enumerate(content if isinstance(content, list | tuple) else ()):
            if kind := _medium(part):
                raise Error(f"messages[{i}].content[{j}] has type {kind!r}, and the model takes only text")
    if tools is not None and not (
        isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)
    ):
        raise Error(f"tools must be a list of JSON schemas, not {tools!r:.80}")


def check_variables(variables: Mapping[str, Any]) -> None:
    for name, neutral in _OTHER_OPTIONS.items():
        if name in variables and variables[name] not in neutral:
            instead = "give it when the model is loaded" if name == "chat_template" else "leave it out"
            raise Error(f"{name} is {variables[name]!r:.80}, which a conversation does not take: {instead}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise Error(f"{name} is {value!r:.80}, and must be true or false")


def render_unfinished(source: str, variables: dict[str, Any]) -> str:
    """The conversation, up to the last character of its last message."""
    from expertly.text.template import render

    if variables["add_generation_prompt"]:
        raise Error("continue_final_message and add_generation_prompt cannot both be true")
    *earlier, last = variables["messages"]
    content, cut = last.get("content"), f"{secrets.randbits(96)} "
    if last.get("tool_calls"):
        raise Error("continue_final_message cannot continue a message that has tool_calls")
    if isinstance(content, str):
        content += cut
    elif isinstance(content, list | tuple) and content and isinstance(content[-1], Mapping):
        content = [*content[:-1], {**content[-1], "text": f"{content[-1].get('text', '')}{cut}"}]
    text = render(source, variables | {"messages": [*earlier, {**last, "content": content}]})
    before, found, after = text.rpartition(cut.strip())
    if not found:
        raise Error("continue_final_message needs a last message whose text the chat template shows")
    return before if after.startswith(" ") else before.rstrip()  # The second is a template that trims.


def _medium(part: object) -> str | None:
    """A part may name its type, or only have a field of that name. Data sets fill absent fields with None."""
    if not isinstance(part, Mapping):
        return None
    return next((kind for kind in _MEDIA if part.get("type") == kind or part.get(kind) is not None), None)
