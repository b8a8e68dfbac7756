"""A chat's messages, arranged so that its template keeps every one of them."""

import json
from collections.abc import Iterator
from itertools import takewhile

from tokenspool.schemas.content import Message as Message
from tokenspool.schemas.content import Part, joined, parts_of, text_part
from tokenspool.schemas.job import Job

_INSTRUCTING = ("system", "developer")  # The second is OpenAI's newer name for the first.
_SCHEMA_NOTE = "When you answer without calling a tool, write only JSON that fits this JSON Schema:"


def arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """To try in turn, the nearest to what was sent first."""
    placed = [*_system_placements(messages)]
    yield from placed
    if not all(each.get("content") or each.get("tool_calls") for each in messages):
        yield from ([*map(_not_empty, each)] for each in placed)
    yield from ([*map(_in_parts, each)] for each in placed)


def _system_placements(messages: list[Message]) -> Iterator[list[Message]]:
    """A template may take system messages anywhere, only at the start, or never."""
    leading = len([*takewhile(lambda each: each["role"] in _INSTRUCTING, messages)])
    rest = [_as_system(each) for each in messages[leading:]]
    yield _merged(messages[:leading]) + rest

    system = _merged([each for each in messages if each["role"] in _INSTRUCTING])
    turns = [each for each in rest if each["role"] != "system"]
    if len(turns) < len(rest):
        yield system + turns
    if system and turns and turns[0]["role"] == "user":
        yield [turns[0] | {"content": _joined(system + turns[:1])}, *turns[1:]]


def with_schema_told(job: Job) -> list[Message]:
    """A model that has tools and is not shown the answer's schema tends to go on calling them.

    The note goes in the first message, since a new system message would replace the template's own.
    """
    assert job.messages
    if job.json_schema is None or not job.tools or job.offer.mode != "auto":
        return job.messages
    first, *rest = job.messages
    note = {"content": f"{_SCHEMA_NOTE} {json.dumps(job.json_schema, ensure_ascii=False)}"}
    return [first | {"content": _joined([first, note])}, *rest]


def _not_empty(message: Message) -> Message:
    """Mistral's templates refuse an empty turn."""
    is_empty = not (message.get("content") or message.get("tool_calls"))
    return message | {"content": " "} if is_empty else message


def _in_parts(message: Message) -> Message:
    """Some templates of multimodal models read a content only if it is a list."""
    return message | {"content": parts_of(message.get("content")) or [text_part("")]}


def _as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] in _INSTRUCTING else message


def _merged(messages: list[Message]) -> list[Message]:
    return [messages[0] | {"role": "system", "content": _joined(messages)}] if messages else []


def _joined(messages: list[Message]) -> str | list[Part]:
    return joined([each["content"] for each in messages if each.get("content")])
