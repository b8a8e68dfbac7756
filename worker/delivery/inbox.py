"""What other threads, and signals, have for the dispatcher."""

import contextlib
import socket
from collections import deque
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


class Inbox:
    """The dispatcher sleeps on its engine and on `wake_ups`, which news makes readable."""

    def __init__(self) -> None:
        self.offers: deque[tuple[int, str]] = deque()  # A priority and an id. See offers.py.
        self.cancelled: deque[str] = deque()  # Lease ids, of any worker of this model.
        self.signals = 0  # How many have asked the worker to stop.
        self.failed = False  # Celery has ended.
        self.wake_ups, self._waker = socket.socketpair()
        self._waker.setblocking(False)

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._waker.send(b"!")

    def signal(self) -> None:
        self.signals += 1
        self.wake()

    def fail(self) -> None:
        self.failed = True
        self.wake()


def take_all(items: deque[T]) -> Iterator[T]:
    while items:
        yield items.popleft()
