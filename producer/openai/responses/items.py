"""Items, of which a response's input and output are lists, and the chat messages that they make."""

import json
import re
from collections.abc import Iterable
from functools import partial
from typing import Any

from tokenspool.producer.openai.responses.tools import qualified
from tokenspool.schemas.chunk import ToolCall
from tokenspool.schemas.content import Part, text_part, url_part
from tokenspool.schemas.errors import InvalidJob

Item = dict[str, Any]

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_ITEM_ID = re.compile(r"[a-z]{2,4}_([0-9a-f]{32})_[0-9]{1,9}")
_TYPES = "message, reasoning, function_call, function_call_output or item_reference"


def item_id(response_id: str, type: str, place: int | str) -> str:
    """It holds its response's id, so that a reference to an item needs no index to be found."""
    return f"{_ID_PREFIXES.get(type, 'fco')}_{response_id.removeprefix('resp_')}_{place}"


def response_of(item_id: str) -> str | None:
    """The id of the response whose output has this item, if any can."""
    match = _ITEM_ID.fullmatch(item_id)
    return f"resp_{match[1]}" if match else None


def message(role: str, parts: list[Item], status: str = "completed") -> Item:
    return {"type": "message", "role": role, "status": status, "content": parts}


def output_text(text: str, logprobs: Iterable[Item] = ()) -> Item:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": [*logprobs]}


def reasoning_text(text: str) -> Item:
    return {"type": "reasoning_text", "text": text}


def reasoning(parts: list[Item], status: str = "completed") -> Item:
    return {"type": "reasoning", "status": status, "summary": [], "content": parts}


def function_call(id: str, name: str, namespace: object, arguments: str, status: str) -> Item:
    call = {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}
    return call | {"status": status} | ({"namespace": namespace} if namespace else {})


def read_items(given: object) -> list[Item]:
    """A request's `input`, in the one form in which items are stored and listed."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise InvalidJob.about("input", "must be text, or a list of items")
    return [_item(each, index) for index, each in enumerate(given)]


def _item(given: object, index: int) -> Item:
    if not isinstance(given, dict):
        raise InvalidJob.about("input", "must be an object", index)
    texts = partial(texts_in, field="input", index=index)
    match given.get("type") or ("message" if "role" in given else "item_reference"), given:
        case "message", {"role": "assistant", "content": content}:
            return message("assistant", [*map(output_text, texts(content))])
        case "message", {"role": "user" | "system" | "developer" as role, "content": content}:
            return message(role, _input_parts(content, index))
        case "message", _:
            complaint = 'needs a "content", and a "role" of user, assistant, system or developer'
        case "reasoning", _:
            thoughts = texts(given.get("content") or given.get("summary") or [])
            return reasoning([*map(reasoning_text, thoughts)])
        case "function_call", {"call_id": str(id), "name": str(name), "arguments": str(arguments)}:
            status = "incomplete" if given.get("status") == "incomplete" else "completed"
            return function_call(id, name, given.get("namespace"), arguments, status)
        case "function_call", _:
            complaint = 'needs a "call_id", a "name" and "arguments", each a string'
        case "function_call_output" as type, {"call_id": str(id), "output": output}:
            parts = _input_parts(output, index)
            only_text = all("text" in each for each in parts)
            output = "\n".join(each["text"] for each in parts) if only_text else parts
            return {"type": type, "call_id": id, "output": output, "status": "completed"}
        case "function_call_output", _:
            complaint = 'needs a "call_id" and an "output"'
        case "item_reference", {"id": str(id)}:
            return {"type": "item_reference", "id": id}
        case _:
            complaint = f"must be of the type {_TYPES}, got {given.get('type')!r:.60}"
    raise InvalidJob.about("input", complaint, index)


def _input_parts(content: object, index: int) -> list[Item]:
    parts: list[Item] = []
    for part in content if isinstance(content, list) else [None]:
        match part:
            case {"type": "input_image", "image_url": str(url)}:
                parts.append({"type": "input_image", "image_url": url, "detail": "auto"})
            case {"type": "input_image"}:
                complaint = 'has an input_image without an "image_url"; send it as a data: URL'
                raise InvalidJob.about("input", complaint, index)
            case _:
                texts = texts_in([part] if isinstance(content, list) else content, "input", index)
                parts += ({"type": "input_text", "text": each} for each in texts)
    return parts


def _chat_content(content: str | list[Item]) -> str | list[Part]:
    if isinstance(content, str):
        return content
    return [text_part(p["text"]) if "text" in p else url_part(p["image_url"]) for p in content]


def texts_in(content: object, field: str, index: int | None = None) -> list[str]:
    """`content` is text, or a list of parts. An error names it as `field`[`index`]."""
    if isinstance(content, str):
        return [content]
    texts = []
    for part in content if isinstance(content, list) else [None]:
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case {"type": "input_json", "data": data}:
                texts.append(json.dumps(data, ensure_ascii=False))
            case {"type": str(type)} if not type.endswith("text"):
                complaint = f"has a part of type {type:.64}; that is not read here"
                raise InvalidJob.about(field, complaint, index)
            case _:
                raise InvalidJob.about(field, "needs text, or a list of parts with text", index)
    return texts


def as_messages(items: list[Item]) -> list[dict[str, Any]]:
    """An assistant's thinking, text and calls are several items, and one message."""
    answered = {each["call_id"] for each in items if each["type"] == "function_call_output"}
    called: set[str] = set()
    messages: list[dict[str, Any]] = []

    def turn(unless_it_has: str | None = None) -> dict[str, Any]:
        """The assistant's message that is under way, or a new one."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or (unless_it_has in last and "tool_calls" not in last):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        text = "\n".join(part["text"] for part in item.get("content", ()) if "text" in part)
        match item:
            case {"type": "reasoning"} if text:
                turn(unless_it_has="content").setdefault("reasoning_content", []).append(text)
            case {"type": "message", "role": "assistant"}:
                turn(unless_it_has="content").setdefault("content", []).append(text)
            case {"type": "message", "role": role}:
                messages.append({"role": role, "content": _chat_content(item["content"])})
            # A call that was cut off is no part of the conversation, unless it has had an answer.
            case {"type": "function_call", "call_id": id, "status": status} if (
                status == "completed" or id in answered
            ):
                name = qualified(item["name"], item.get("namespace"))
                call = ToolCall(id=id, name=name, arguments=item["arguments"])
                turn().setdefault("tool_calls", []).append(call.as_openai())
                called.add(id)
            case {"type": "function_call_output", "call_id": id}:
                if id not in called:
                    complaint = (
                        f"has an output for {id!r:.80}, which no earlier call has as call_id"
                    )
                    raise InvalidJob.about("input", complaint)
                content = _chat_content(item["output"])
                messages.append({"role": "tool", "tool_call_id": id, "content": content})
            case {"type": "item_reference"}:
                complaint = "refers to a stored item, which only a request to /v1/responses can"
                raise InvalidJob.about("input", complaint)
    for own in (each for each in messages if each["role"] == "assistant"):
        own |= {key: "".join(own[key]) for key in ("reasoning_content", "content") if key in own}
    return messages
