"""A message's `content`: text, or a list of parts that has images among its texts."""

import base64
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tokenspool.schemas.errors import InvalidJob

Message = dict[str, Any]
Part = dict[str, Any]

MAX_IMAGES = 64  # In one job.
_DATA_URL = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")  # Tools break long lines, and browsers allow it.


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(data: bytes) -> Part:
    return {"type": "image", "data": data}


def url_part(url: str) -> Part:
    return {"type": "image_url", "image_url": {"url": url}}


def parts_of(content: str | list[Part] | None) -> list[Part]:
    return content if isinstance(content, list) else [text_part(content)] if content else []


def joined(contents: Sequence[str | list[Part]]) -> str | list[Part]:
    """As one content, with an empty line between them."""
    if all(isinstance(each, str) for each in contents):
        return "\n\n".join(map(str, contents))
    return [part for each in contents for part in (text_part("\n\n"), *parts_of(each))][1:]


def images_in(messages: Sequence[Message] | None) -> Iterator[tuple[int, bytes]]:
    """Each image of a checked job, after the index of its message."""
    for index, message in enumerate(messages or ()):
        if isinstance(parts := message.get("content"), list):
            yield from ((index, each["data"]) for each in parts if each["type"] == "image")


def checked_content(parts: list[Any], role: str, index: int) -> str | list[Part]:
    """A list of parts in the one form that workers know. With no image, that is one text."""
    checked = [_part(each, index) for each in parts]
    if all(each["type"] == "text" for each in checked):
        return "\n".join(each["text"] for each in checked)
    if role not in ("user", "tool"):
        raise InvalidJob.about(
            "messages", "has an image, which only a user or a tool can send", index
        )
    return checked


def _part(part: object, index: int) -> Part:
    match part:
        case {"type": "text", "text": str(text)}:
            return text_part(text)
        case {"type": "image", "data": bytes(data)}:
            return image_part(data)
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return image_part(bytes_in(url, "messages", index))
        case {"type": "image" | "image_url"}:
            complaint = (
                'has an image with neither bytes as its "data", nor an "image_url" with a "url"'
            )
        case {"type": str(kind)} if kind != "text":
            complaint = f"has a part of type {kind:.64}; only text and images are read"
        case _:
            complaint = "has a part without its type or its text"
    raise InvalidJob.about("messages", complaint, index)


def bytes_in(url: str, field: str, index: int | None = None) -> bytes:
    """Nothing is ever fetched or opened for a job, since its sender could aim that anywhere."""
    if not (opening := _DATA_URL.match(url)):
        complaint = f"has an image at {url!r:.80}, and no URL is fetched; send its bytes"
        raise InvalidJob.about(field, f"{complaint}, as in data:image/png;base64,...", index)
    try:
        digits = url[opening.end() :].translate(_URL_SAFE).rstrip("=")
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise InvalidJob.about(field, f"has an image that is not base64: {error}", index) from None
