"""What the text layer needs from an engine that embeds or reranks. It too sees only token ids."""

from collections.abc import Sequence
from socket import socket
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from tokenspool.worker.engine.interface import Fault, Interruption
from tokenspool.worker.tokens import Text

Vectors = npt.NDArray[np.float32]  # [texts, size], before any normalisation or sigmoid.


class Finished(NamedTuple):
    id: str
    outcome: Vectors | Fault | Interruption


class Pooler(Protocol):
    size: int  # Of a vector. A reranker's has one number.
    capacity: int  # The tokens that it should hold, so as never to wait for the next job.
    outage: bool  # Its server is away.

    def add(self, id: str, texts: Sequence[Text], priority: int) -> None:
        """At least one text."""

    def abort(self, id: str) -> None: ...

    def wait(self, orders: socket) -> None:
        """Sleep until there is a step to take, or `orders` is readable."""

    def step(self) -> list[Finished]: ...
