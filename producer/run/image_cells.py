"""The cells of `--image-column`, as the parts of a user's message."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenspool.producer.run.readers.record import column_key
from tokenspool.schemas.content import Part, bytes_in, image_part, images_in, parts_of
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import MAX_JOB_BYTES, Job

MAX_ROW_BYTES = 256 * 2**20
_URL = re.compile(r"data:|[a-z][a-z0-9+.-]+://", re.IGNORECASE)


class ImageColumn:
    def __init__(self, name: str, input: Path | None = None) -> None:
        """Paths are relative to the folder of `input`, or with none to the current one."""
        self.name = name
        self._folder = Path() if input is None else input if input.is_dir() else input.parent

    def among(self, columns: Collection[str]) -> str | None:
        """As it is spelled there."""
        alike = (each for each in columns if column_key(each) == column_key(self.name))
        return self.name if self.name in columns else next(alike, None)

    def check(self, columns: Collection[str]) -> str | None:
        listed = ", ".join(f"{each!r:.60}" for each in columns if each)
        missing = f"--image-column names {self.name!r}, but the columns are {listed}"
        return None if self.among(columns) else missing

    def read(self, row: dict[str, Any]) -> list[Part]:
        """A cell is a path, bytes, a `data:` URL, a Hugging Face image, or a list of those."""
        if not (column := self.among(row)):
            raise InvalidJob(str(self.check(row)))
        cell = row[column]
        cells = cell if isinstance(cell, list) and cell else [cell]
        return [image_part(self._bytes_of(each)) for each in cells]

    def _bytes_of(self, cell: object) -> bytes:
        match cell:
            case bytes(data) | {"bytes": bytes(data)} if data:
                return data
            case str(text) | {"path": str(text)} if text := text.strip():
                return bytes_in(text, self.name) if _URL.match(text) else self._file(text)
        held = f"holds {cell!r:.60}" if cell and str(cell).strip() else "is empty"
        raise InvalidJob(f"column {self.name!r} {held}; it takes an image's path, or its bytes")

    def _file(self, text: str) -> bytes:
        try:
            path = self._folder / Path(text).expanduser()
            if not path.exists() and "\\" in text:  # The table was made on Windows.
                path = self._folder / text.replace("\\", "/")
            if (size := path.stat().st_size) > MAX_JOB_BYTES:
                cause = f"it has {size:,} bytes, and the limit is {MAX_JOB_BYTES:,}"
            elif path.is_file():
                return path.read_bytes()
            else:
                cause = "it is not a file"
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or str(error)
        raise InvalidJob(f"cannot read the image {text!r:.200}: {cause}")


def check_copies(job: Job, n: int) -> None:
    """Each sample of a row is a job with a copy of the images, and all go to Redis at once."""
    if (size := n * sum(len(data) for _, data in images_in(job.messages))) > MAX_ROW_BYTES:
        sizes = f"{size:,} bytes, and the limit is {MAX_ROW_BYTES:,}"
        raise InvalidJob(f"with --n {n} the row's images make {sizes}; lower --n, or shrink them")


def with_images(fields: dict[str, Any], images: list[Part]) -> dict[str, Any]:
    """They go before the text of the last user's message, as models are trained to have them."""
    messages = fields.get("messages")
    for at, message in reversed([*enumerate(messages)] if isinstance(messages, list) else []):
        match message:
            case {"role": "user", "content": str() | list() as content}:
                changed = message | {"content": images + parts_of(content)}
                return fields | {
                    "messages": [*fields["messages"][:at], changed, *fields["messages"][at + 1 :]]
                }
    raise InvalidJob(
        'an image needs a "prompt", or "messages" with one of a user\'s, or --template'
    )
