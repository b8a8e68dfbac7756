"""What other threads, and signals, have for the dispatcher."""

import contextlib
import socket
from collections import deque
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


class Inbox:
    """`bell` turns readable when there is news, so the dispatcher sleeps on it and its engine."""

    def __init__(self) -> None:
        self.offers: deque[tuple[int, str]] = deque()  # A priority and an id. See offers.py.
        self.cancelled: deque[str] = deque()  # Keys, of any worker of this model.
        self.signals = 0  # How many have asked the worker to stop.
        self.failed = False  # Celery has ended.
        self.bell, self._wake_up = socket.socketpair()
        self._wake_up.setblocking(False)

    def ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wake_up.send(b"!")

    def signal(self) -> None:
        self.signals += 1
        self.ring()

    def fail(self) -> None:
        self.failed = True
        self.ring()


def take_all(items: deque[T]) -> Iterator[T]:
    while items:
        yield items.popleft()
