"""Running the rows on a thread of their own, while the caller's thread takes their results."""

import asyncio
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from tokenspool.producer.run.running import Work

THREAD_NAME = "tokenspool.run"
_LENGTH_BYTES = 8


class ResultQueue:
    """A queue of results in a file, so that a slow reader takes no memory and delays no row."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._changed = threading.Condition()
        self._written = self._flushed = self._taken = self._offset = 0
        self._ended = False

    def write(self, line: bytes) -> None:
        self._file.write(len(line).to_bytes(_LENGTH_BYTES) + line)
        self._written += 1

    def flush(self) -> None:
        self._file.flush()
        with self._changed:
            self._flushed = self._written
            self._changed.notify()

    def finish(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify()

    def while_running(self, most: int) -> Iterator[dict[str, Any]]:
        """Results as they come, until the run ends or `most` have been taken."""
        while self._taken < most:
            with self._changed:
                self._changed.wait_for(lambda: self._ended or self._taken < self._flushed)
            if self._ended:
                return
            yield self._take()

    def rest(self) -> Iterator[dict[str, Any]]:
        while self._taken < self._flushed:
            yield self._take()

    def _take(self) -> dict[str, Any]:
        length = int.from_bytes(os.pread(self._file.fileno(), _LENGTH_BYTES, self._offset))
        line = os.pread(self._file.fileno(), length, self._offset + _LENGTH_BYTES)
        self._offset += _LENGTH_BYTES + length
        self._taken += 1
        result: dict[str, Any] = json.loads(line)
        return result


@contextmanager
def in_background(work: Work, results: ResultQueue) -> Iterator[None]:
    """The block's end waits for `work`, and raises what it raised. An exception cancels it.

    It gets a loop of its own, since the caller's thread may be running one, as a notebook's is.
    """
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    ended = threading.Event()  # Ctrl-C during `Thread.join` can mark a live thread as ended.

    def serve() -> None:
        try:
            loop.run_until_complete(asyncio.wait([task]))
        finally:
            results.finish()
            ended.set()

    threading.Thread(target=serve, name=THREAD_NAME, daemon=True).start()
    try:
        yield
        ended.wait()
        task.result()
    finally:
        loop.call_soon_threadsafe(task.cancel)
        ended.wait()
        loop.close()
