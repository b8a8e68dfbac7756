"""Earlier calls, from OpenAI's form into the one that a chat template expects."""

import json
import re
from contextlib import suppress
from typing import Any

from tokenspool.schemas.formats import FIRST_FORMAT
from tokenspool.worker.text.prompts.messages import Message
from tokenspool.worker.text.replies.calls import short_id
from tokenspool.worker.text.replies.syntaxes import built_in_syntax

_ASKS_FOR_NONE = re.compile(r"content\W* is none")
_THOUGHT_KEYS = ("thinking", "reasoning_content", "reasoning")
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def histories(messages: list[Message], template: str, format: int) -> list[list[Message]]:
    """To try in turn. Most templates want arguments decoded, but a few join them to a string."""
    messages = [each if each.get("content") else each | {"content": ""} for each in messages]
    if not any("tool_calls" in each for each in messages):
        return [messages]
    family = built_in_syntax(template).family
    messages = [_without_empty_calls(each) for each in messages]
    if family in ("llama", "harmony"):
        messages = _one_call_a_turn(messages)
    if family in ("mistral", "mistral_array"):
        messages = [*map(_with_short_ids, messages)]
    if family == "harmony":
        messages = [_with_thinking(each, format) for each in messages]
    if family == "granite_array" and format != FIRST_FORMAT:
        messages = [*map(_with_calls_as_text, messages)]
    return [
        [_as_expected(each, no_content, decode) for each in messages]
        for no_content in ([None, ""] if _ASKS_FOR_NONE.search(template) else [""])
        for decode in (True, False)
    ]


def _calls(message: Message) -> list[dict[str, Any]]:
    """None unless they are in OpenAI's form. Any other is left to the template."""
    calls = message.get("tool_calls")
    if isinstance(calls, list) and all(isinstance(each, dict) for each in calls):
        return calls if all(isinstance(each.get("function"), dict) for each in calls) else []
    return []


def _without_empty_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if value or key != "tool_calls"}


def _as_expected(message: Message, no_content: str | None, decode: bool) -> Message:
    if not (calls := _calls(message)):
        return message
    calls = [each | {"function": _decoded(each["function"])} for each in calls] if decode else calls
    return message | {"content": message.get("content") or no_content, "tool_calls": calls}


def _decoded(function: dict[str, Any]) -> dict[str, Any]:
    if isinstance(text := function.get("arguments") or "{}", str):
        text = "{}" if text.strip() in ("", "null") else text
        with suppress(ValueError, RecursionError):
            if isinstance(arguments := json.loads(text), dict):
                json.dumps(arguments, ensure_ascii=False).encode()  # No half characters.
                return function | {"arguments": arguments}
    return function


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """These templates refuse a second call, or leave it out. So each goes before its own result."""
    turns: list[Message] = []
    waiting: list[Message] = []

    def turn_for(call: Message) -> Message:
        return {"role": "assistant", "tool_calls": [call]}

    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [each.get("id") for each in waiting]
            answered = ids.index(id) if (id := message.get("tool_call_id")) in ids else 0
            turn = turn_for(waiting.pop(answered))
            turns.append(turns.pop() | turn if turns[-1]["role"] == "assistant" else turn)
        elif waiting:
            turns += map(turn_for, waiting)
            waiting = []
        if len(calls := _calls(message)) > 1:
            message, waiting = message | {"tool_calls": None}, [*calls]
            message = _without_empty_calls(message | {"content": message.get("content") or ""})
        turns.append(message)
    return [*turns, *map(turn_for, waiting)]


def _with_short_ids(message: Message) -> Message:
    def short(id: object) -> str:
        return str(id) if _SHORT_ID.fullmatch(str(id)) else short_id(str(id))

    if calls := _calls(message):
        return message | {"tool_calls": [each | {"id": short(each.get("id"))} for each in calls]}
    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    return message


def _with_thinking(message: Message, format: int) -> Message:
    """Harmony keeps the thinking that led to a call, under its own name. It has one place for that
    and for any text beside the call, and refuses both."""
    thought = next(filter(None, map(message.get, _THOUGHT_KEYS)), None)
    text = message.get("content")
    if not (thought and _calls(message)) or (text and format == FIRST_FORMAT):
        return message
    rest = {key: value for key, value in message.items() if key not in _THOUGHT_KEYS}
    return rest | {"content": "", "thinking": f"{thought}\n\n{text}" if text else thought}


def _with_calls_as_text(message: Message) -> Message:
    """Granite 3's template reads only a message's content."""
    functions = [_decoded(each["function"]) for each in _calls(message)]
    calls = [{key: each.get(key) for key in ("name", "arguments")} for each in functions]
    written = "<|tool_call|>" + json.dumps(calls, ensure_ascii=False) if calls else ""
    return message | {"content": message["content"] + written} if written else message
