"""What other threads, and signals, have for the dispatcher."""

import contextlib
import socket
from collections import deque
from collections.abc import Iterator


class Inbox:
    """`bell` turns readable when there is news, so the dispatcher sleeps on it and its engine."""

    def __init__(self) -> None:
        self.popped: deque[str] = deque()  # Ids of jobs that Celery took from the queue.
        self.cancelled: deque[str] = deque()  # Keys, of any worker of this model.
        self.exit_status: int | None = None
        self.bell, self._wake_up = socket.socketpair()
        self._wake_up.setblocking(False)

    def ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wake_up.send(b"!")

    def stop(self, exit_status: int) -> None:
        if self.exit_status is None:
            self.exit_status = exit_status
        self.ring()


def drain(items: deque[str]) -> Iterator[str]:
    while items:
        yield items.popleft()
