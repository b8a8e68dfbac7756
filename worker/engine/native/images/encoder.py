"""Images as the engine takes them: checked and measured for a prompt, then embedded in threads."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future
from typing import TYPE_CHECKING, Generic, TypeVar

from tokenspool.worker.engine.interface import Adapter, Image
from tokenspool.worker.engine.native.step import Floats
from tokenspool.worker.models.files.lora import LoraFiles
from tokenspool.worker.models.vision.kinds import Placeholder, Processed
from tokenspool.worker.models.vision.pictures import BadImage, decode

if TYPE_CHECKING:
    from tokenspool.worker.models.vision.tower import Tower

CACHE_BYTES = 256 * 2**20  # For embeddings, and as much again for processed pixels.
SIZES_REMEMBERED = 4096

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """A cache that drops what has been unused for longest. Any thread may use it."""

    def __init__(self, room: int, size_of: Callable[[Value], int]) -> None:
        self._room, self._size_of, self._lock = room, size_of, threading.Lock()
        self._size, self._values = room, OrderedDict[Hashable, Value]()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def put(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            if key not in self._values and self._size_of(value) <= self._size:
                self._values[key], self._room = value, self._room - self._size_of(value)
            while self._room < 0:
                self._room += self._size_of(self._values.popitem(last=False)[1])
        return value


class ImageEncoder:
    def __init__(self, tower: "Tower", threads: Executor, at_once: int) -> None:
        """`threads` has `at_once` of them."""
        self.marker, self.token = tower.kind.marker, tower.kind.token
        self._tower, self._threads, self._at_once = tower, threads, at_once
        self._placeholders = Recent[Placeholder](SIZES_REMEMBERED, lambda _: 1)
        # Pixels take far more room than their file. So a job that waits keeps only that, and
        # if they are gone from here by its turn, the tower is the bottleneck anyway.
        self._processed = Recent[Processed](CACHE_BYTES, lambda each: each["pixel_values"].nbytes)
        self._embeddings = Recent[Floats](CACHE_BYTES, lambda each: each.nbytes)
        self._running: dict[Hashable, Future[Floats]] = {}

    def read(self, data: bytes) -> Image:
        """Decodes all of it, so that a damaged file fails without waiting for the tower."""
        digest, picture = hashlib.sha256(data).digest(), decode(data)
        if not (placeholder := self._placeholders.get(picture.size)):
            try:
                processed = self._processed.put(digest, self._tower.process(picture))
            except ValueError as error:
                raise BadImage(f"has a shape that this model cannot take: {error!s:.200}") from None
            placeholder = self._placeholders.put(
                picture.size, self._tower.kind.placeholder(processed)
            )
        return Image(data, digest, *placeholder, whole=self._tower.kind.block > 0)

    def embed(self, image: Image, adapter: Adapter | None, scope: str) -> Future[Floats] | None:
        """None if the threads have enough to do: the caller's most urgent image should be next.

        Only requests of one `scope` share the work, or its speed would tell what others have sent.
        """
        key = image.digest, scope
        self._running = {at: each for at, each in self._running.items() if not each.done()}
        if key in self._running:
            return self._running[key]
        if (known := self._embeddings.get(key)) is not None:
            (done := Future[Floats]()).set_result(known)
            return done
        if len(self._running) >= self._at_once:
            return None
        self._running[key] = self._threads.submit(self._embed, image, adapter, key)
        return self._running[key]

    def _embed(self, image: Image, adapter: Adapter | None, key: Hashable) -> Floats:
        tower, files = self._tower, adapter and adapter.files
        processed = self._processed.get(image.digest) or tower.process(decode(image.data))
        embeddings = tower.embed(
            processed, tower.updates_of(LoraFiles(files.folder)) if files else None
        )
        if (rows := embeddings.shape[1]) != len(image.positions):
            raise ValueError(f"the tower gives {rows} rows for {len(image.positions)} tokens")
        return self._embeddings.put(key, embeddings)
