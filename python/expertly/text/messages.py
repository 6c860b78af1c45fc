"""Messages and tools as OpenAI's clients send them, checked and put in the form that chat templates take."""

import re
from collections import deque
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

from expertly.errors import Error
from expertly.text.reply import json_object

Message = dict[str, Any]
TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_ROLES = ("system", "developer", "user", "assistant", "tool")


def convert_messages(messages: object) -> list[Message]:
    """New messages whose content is a string, and whose calls have objects for arguments."""
    if not isinstance(messages, list | tuple) or not messages:
        raise Error(f"messages must be a list of at least one message, not {messages!r:.80}")
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def check_tools(tools: object) -> list[Message]:
    checked: dict[str, Message] = {}
    for i, tool in enumerate(_list(tools, "tools")):
        function = _function(tool, f"tools[{i}]")
        if not TOOL_NAME.fullmatch(name := function["name"]):
            raise Error(f"tools[{i}].function.name is {name!r:.80}, and must match {TOOL_NAME.pattern}")
        if name in checked:
            raise Error(f"tools[{i}] repeats the name {name!r}")
        for key, kind in (("description", str), ("parameters", Mapping), ("strict", bool)):
            if not isinstance(function.get(key), kind | None):
                raise Error(f"tools[{i}].function.{key} cannot be {function[key]!r:.80}")
        checked[name] = {**tool, "function": {k: v for k, v in function.items() if v is not None}}
    return list(checked.values())


def function_of(holder: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of a tool or a call. In transformers' conversations, either may be the bare function."""
    inner = holder.get("function")
    return inner if isinstance(inner, Mapping) else holder


def plain_text(content: object) -> str:
    return _text(content or "", "a message's content")


def one_system_message(messages: list[Message]) -> list[Message]:
    """The system messages, joined at the front."""
    system = [message for message in messages if message["role"] == "system"]
    content = "\n\n".join(plain_text(message.get("content")) for message in system)
    first = [system[0] | {"content": content}] if system else []
    return first + [message for message in messages if message["role"] != "system"]


def one_call_each(messages: list[Message]) -> list[Message]:
    """A message for each call, followed by its result. Any words stay with the first."""
    rest, arranged = deque(messages), []
    while rest:
        if not (calls := (message := rest.popleft()).get("tool_calls")):
            arranged.append(message)
            continue
        results: dict[str | None, deque[Message]] = {}
        while rest and rest[0]["role"] == "tool":
            results.setdefault(rest[0].get("tool_call_id"), deque()).append(rest.popleft())
        for call in calls:
            arranged.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            if matching := results.get(call.get("id")) or results.get(None):
                arranged.append(matching.popleft())
        arranged += [result for others in results.values() for result in others]
    return arranged


def results_in_order(messages: list[Message]) -> list[Message]:
    """With each run of results in the order of their calls."""
    arranged: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        calls = arranged[-1].get("tool_calls", ()) if arranged and is_result else ()
        places = {call["id"]: place for place, call in enumerate(calls)}
        arranged += sorted(run, key=lambda message: places.get(message.get("tool_call_id"), len(calls)))
    return arranged


def rename_calls(messages: list[Message], make_id: Callable[[str, int], str]) -> list[Message]:
    """Give each call and its result an id made of the tool's name and the number of earlier calls."""
    renamed: dict[str, deque[str]] = {}  # Clients repeat ids, or leave them empty.
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            renamed = {}
        for call in calls or ():
            renamed.setdefault(call["id"], deque()).append(new := make_id(call["function"]["name"], count))
            call["id"], count = new, count + 1
        if message["role"] == "tool" and (waiting := renamed.get(message.get("tool_call_id", ""))):
            message["tool_call_id"] = waiting.popleft() if len(waiting) > 1 else waiting[0]
    return messages


def _message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise Error(f"{where} must be an object, not {message!r:.80}")
    if (role := message.get("role")) not in _ROLES:
        raise Error(f"{where}.role is {role!r:.80}, and must be one of {', '.join(_ROLES)}")
    for key in ("audio", "function_call"):
        if message.get(key) is not None:
            raise Error(f"{where}.{key} is not supported")
    content = message.get("content")
    if content is None and role == "assistant":
        content = message.get("refusal") or ""
    result = {
        "role": "system" if role == "developer" else role,
        "content": _text(content, f"{where}.content"),
    }

    fields = {key: message.get(key) for key in ("name", "tool_call_id", "reasoning_content")}
    fields["reasoning_content"] = fields["reasoning_content"] or message.get("reasoning")
    result |= {key: _string(value, f"{where}.{key}") for key, value in fields.items() if value is not None}
    if calls := _list(message.get("tool_calls"), f"{where}.tool_calls"):
        if role != "assistant":
            raise Error(f"{where} has tool_calls, but its role is {role!r}")
        result["tool_calls"] = [_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return result


def _text(content: object, where: str) -> str:
    if not isinstance(content, list | tuple):
        return _string(content, where)
    texts = []
    for i, part in enumerate(content):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in ("text", "refusal"):
            raise Error(f"{where}[{i}] has type {kind!r:.80}, and the model takes only text")
        texts.append(_string(part.get(kind), f"{where}[{i}].{kind}"))
    return "\n".join(texts)


def _call(call: Any, where: str) -> Message:
    """Whatever a model wrote must be taken back: any name, and arguments that are cut off or are not JSON."""
    function = _function(call, where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        parsed = json_object(arguments) if arguments.strip() else {}
        arguments = {"arguments": arguments} if parsed is None else parsed  # Templates need an object.
    if not isinstance(arguments, Mapping):
        raise Error(f"{where}.function.arguments must be a string or an object, not {arguments!r:.80}")
    return {
        "id": _string(call.get("id") or "", f"{where}.id"),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _function(holder: object, where: str) -> Mapping[str, Any]:
    if not isinstance(holder, Mapping) or holder.get("type", "function") != "function":
        raise Error(f"{where} must be an object of type 'function', not {holder!r:.80}")
    if not isinstance(function := holder.get("function"), Mapping):
        raise Error(f"{where}.function must be an object, not {function!r:.80}")
    _string(function.get("name"), f"{where}.function.name")
    return function


def _list(value: object, where: str) -> list[Any]:
    if not isinstance(value, list | tuple | None):
        raise Error(f"{where} must be a list, not {value!r:.80}")
    return list(value or ())


def _string(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise Error(f"{where} must be a string, not {value!r:.80}")
    return value
