"""A chat's images in its prompt: first as its template's markers, then as runs of tokens."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from itertools import groupby
from threading import Event
from typing import Any

from tokenspool.schemas.content import Message, Part, images_in, parts_of, text_part
from tokenspool.schemas.errors import InvalidJob
from tokenspool.worker.engine.interface import Image, Vision

# The text on either side of it is tokenized apart. That keeps a user's own "<image>" plain text.
CUT = "\ufdd0cut\ufdd0"


class ImagePrompts:
    def __init__(self, vision: Vision, tokenizer: Any, context: int) -> None:
        self._vision, self._context = vision, context
        self._token_id: int = tokenizer.convert_tokens_to_ids(vision.token)

    def read(self, messages: list[Message], must_fit: bool, cancelled: Event) -> list[Image]:
        images, tokens = list[Image](), 0
        for index, data in images_in(messages):
            if cancelled.is_set():
                raise CancelledError
            try:
                images.append(self._vision.read(data))
            except ValueError as error:
                raise InvalidJob.about("messages", f"has an image that {error}", index) from None
            tokens += self._tokens_of(images[-1])
            if must_fit and tokens > self._context:
                counts = f"at least {tokens} tokens; the model's context holds {self._context}"
                raise InvalidJob(f"the images take {counts}", "prompt_too_long")
        return images

    def for_template(self, messages: list[Message]) -> list[Message]:
        """With no image's bytes, and no text that could pass for an image."""

        def plain(text: str) -> str:
            for name in self._vision.marker, self._vision.token:
                text = text.replace(name, name[0] + CUT + name[1:])
            return text

        def part(each: Part) -> Part:
            return text_part(plain(each["text"])) if each["type"] == "text" else {"type": "image"}

        def content(own: str | list[Part]) -> str | list[Part]:
            return plain(own) if isinstance(own, str) else [*map(part, own)]

        return [m | {"content": content(m["content"])} if m.get("content") else m for m in messages]

    def check_kept(self, text: str, images: int) -> None:
        if (markers := text.count(self._vision.marker)) != images:
            raise ValueError(f"it writes {self._vision.marker} {markers} times for {images} images")

    def expanded(self, text: str, images: list[Image]) -> str:
        first, *rest = text.split(self._vision.marker)
        return first + "".join(
            each.placeholder + after for each, after in zip(images, rest, strict=True)
        )

    def placed(self, ids: list[int], images: list[Image]) -> list[Image]:
        """With their positions among the prompt's tokens."""
        positions = [at for at, id in enumerate(ids) if id == self._token_id]
        if len(positions) != sum(map(self._tokens_of, images)):
            raise InvalidJob(
                f"{self._vision.token} stands for an image, and cannot be in a tool's text"
            )
        placed = []
        for image in images:
            count = self._tokens_of(image)
            placed.append(image._replace(positions=positions[:count]))
            del positions[:count]
        return placed

    def _tokens_of(self, image: Image) -> int:
        return image.placeholder.count(self._vision.token)


def image_placements(messages: list[Message]) -> Iterator[list[Message]]:
    """To try in turn. Many templates drop an image in a tool's result, so it may follow that."""
    yield messages
    if not any(
        each["role"] == "tool" and isinstance(each.get("content"), list) for each in messages
    ):
        return
    moved: list[Message] = []
    for are_results, run in groupby(messages, lambda each: each["role"] == "tool"):
        images: list[Part] = []
        for message in run:
            if are_results:
                parts = parts_of(message.get("content"))
                images += [each for each in parts if each["type"] == "image"]
                message = message | {
                    "content": "\n".join(each["text"] for each in parts if "text" in each)
                }
            moved.append(message)
        moved += [{"role": "user", "content": images}] * bool(images)
    yield moved
