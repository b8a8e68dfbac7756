"""Anthropic's messages, which are lists of blocks, as a chat's."""

import json
from typing import Any

from tokenspool.producer.openai.responses.items import texts_in
from tokenspool.schemas.chunk import ToolCall
from tokenspool.schemas.content import Part, text_part, url_part
from tokenspool.schemas.errors import InvalidJob

Message = dict[str, Any]

# Claude Code opens its system prompt with this block. It differs in every request, so with it no
# two would share a cached prefix.
_BILLING = "x-anthropic-billing-header:"
_NEEDS = {
    "text": 'a "text"',
    "thinking": 'a "thinking", and the role assistant',
    "tool_use": 'an "id", a "name", an object as its "input", and the role assistant',
    "image": "the role user",
    "tool_result": 'a "tool_use_id", and the role user',
}


def as_chat(system: object, messages: list[Message]) -> list[Message]:
    """As at Anthropic, neighbouring messages of one role are one turn."""
    chat: list[Message] = []
    for text in texts_in(system, "system") if system else ():
        _add_text(chat, "system", text)
    for index, message in enumerate(messages):
        role, content = message.get("role"), message.get("content")
        if role not in ("user", "assistant", "system") or not isinstance(content, str | list):
            complaint = (
                'needs a "role" of user, assistant or system, and text or blocks as its "content"'
            )
            raise InvalidJob.about("messages", complaint, index)
        if isinstance(content, str) or not content:
            content = [{"type": "text", "text": content or ""}]
        for block in content:
            _add_block(chat, role, block, index)
    return chat


def _add_block(chat: list[Message], role: str, block: Any, index: int) -> None:
    match role, block:
        case _, {"type": "text", "text": str(text)}:
            _add_text(chat, role, text)
        case "assistant", {"type": "thinking", "thinking": str(text)}:
            _add_text(chat, role, text, as_type="thinking")
        case "assistant", {"type": "redacted_thinking"}:
            pass  # Only Anthropic can read it.
        case "assistant", {"type": "tool_use", "id": str(id), "name": str(name), "input": dict()}:
            arguments = json.dumps(block["input"], ensure_ascii=False)
            call = ToolCall(id=id, name=name, arguments=arguments)
            _turn(chat, role).setdefault("tool_calls", []).append(call.as_openai())
        case "user", {"type": "tool_result", "tool_use_id": str(id)}:
            chat.append({"role": "tool", "tool_call_id": id, "content": _result(block, index)})
        case "user", {"type": "image"}:
            _turn(chat, role)["content"].append(_image(block, index))
        case _, {"type": str(type)}:
            cause = (
                f"it needs {_NEEDS[type]}"
                if type in _NEEDS
                else "only text, images and tools are read"
            )
            raise InvalidJob.about("messages", f"has a block of type {type:.64}; {cause}", index)
        case _:
            raise InvalidJob.about("messages", 'has a block without a "type"', index)


def _result(block: dict[str, Any], index: int) -> list[Part]:
    content = block.get("content") or ""
    parts: list[Part] = []
    for each in content if isinstance(content, list) else [{"text": content}]:
        if isinstance(each, dict) and each.get("type") == "image":
            parts.append(_image(each, index))
        else:
            parts += map(text_part, texts_in([each], "messages", index))
    if block.get("is_error"):
        said = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
        parts.insert(0, text_part(f"Error: {said}"))
    return parts


def _image(block: dict[str, Any], index: int) -> Part:
    match block.get("source"):
        case {"type": "base64", "data": str(data)}:
            return url_part(f"data:;base64,{data}")
        case {"type": "url", "url": str(url)}:
            return url_part(url)
    complaint = 'has an image whose "source" is not of the type base64, with its "data"'
    raise InvalidJob.about("messages", complaint, index)


def _add_text(chat: list[Message], role: str, text: str, as_type: str = "text") -> None:
    if not (role == "system" and text.startswith(_BILLING)):
        _turn(chat, role)["content"].append({"type": as_type, as_type: text})


def _turn(chat: list[Message], role: str) -> Message:
    if not chat or chat[-1]["role"] != role:
        chat.append({"role": role, "content": []})
    return chat[-1]
