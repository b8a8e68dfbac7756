"""Our own engine for embedding and reranking. A step packs whole texts, with no padding."""

import select
from collections.abc import Sequence
from dataclasses import dataclass
from socket import socket

import numpy as np
import torch

from tokenspool.worker.engine.pooling import Finished, Pooler, Vectors
from tokenspool.worker.engine.waiting import Waiting
from tokenspool.worker.models.pooling.embedder import Embedder
from tokenspool.worker.models.pooling.interface import Work
from tokenspool.worker.tokens import Text

STEPS_HELD = 8


@dataclass(slots=True, eq=False)
class _Request:
    id: str
    texts: Sequence[Text]
    priority: int
    vectors: Vectors
    taken: int = 0  # So many of its texts are done, or in the step that is under way.


class NativePooler(Pooler):
    outage = False

    def __init__(self, embedder: Embedder, step_tokens: int) -> None:
        embedder.encoder.reserve(step_tokens)
        self.size, self.capacity = embedder.size, STEPS_HELD * step_tokens
        self._embedder, self._step_tokens = embedder, step_tokens
        self._requests: dict[str, _Request] = {}
        self._waiting = Waiting[_Request]()
        # The step that is under way, and each request's part in it.
        self._work: Work | None = None
        self._parts: list[tuple[_Request, slice]] = []

    def add(self, id: str, texts: Sequence[Text], priority: int) -> None:
        vectors = np.empty((len(texts), self.size), np.float32)
        self._requests[id] = _Request(id, texts, priority, vectors)
        self._waiting.append(self._requests[id])

    def abort(self, id: str) -> None:
        if (request := self._requests.pop(id, None)) and request.taken < len(request.texts):
            self._waiting.remove(request)
        if not any(each.id in self._requests for each, _ in self._parts):
            self._work = None

    def wait(self, orders: socket) -> None:
        if not self._requests:
            select.select([orders], [], [])

    @torch.inference_mode()
    def step(self) -> list[Finished]:
        if not self._requests:
            return []
        self._work = self._work or self._embedder.run(self._next_texts())
        try:
            next(self._work)
        except StopIteration as ending:
            self._work = None
            return self._share_out(ending.value.cpu().numpy())
        return []

    def _next_texts(self) -> list[Text]:
        """By priority, and then by age. A text that is too long for a step is alone."""
        texts: list[Text] = []
        room, cost, self._parts = self._step_tokens, self._embedder.encoder.cost, []
        while request := self._waiting.first:
            first = request.taken
            for text in request.texts[first:]:
                if (room := room - cost(len(text.ids))) < 0 and texts:
                    break
                texts.append(text)
                request.taken += 1
            self._parts.append((request, slice(first, request.taken)))
            if request.taken < len(request.texts):
                break
            self._waiting.remove(request)
        return texts

    def _share_out(self, vectors: Vectors) -> list[Finished]:
        finished = []
        for request, part in self._parts:
            request.vectors[part], vectors = np.split(vectors, [part.stop - part.start])
            if part.stop == len(request.texts) and self._requests.pop(request.id, None):
                finished.append(Finished(request.id, request.vectors))
        return finished
