"""Embedding and reranking on a vLLM server. We tokenize and cut the texts, and it pools."""

import asyncio
import base64
import logging
from collections.abc import Sequence
from socket import socket
from typing import Any

import numpy as np

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.engine.interface import Capabilities, Fault, Interruption
from tokenspool.worker.engine.pooling import Finished, Pooler, Vectors
from tokenspool.worker.engine.remote.checks import check_splitting
from tokenspool.worker.engine.remote.http import Answer
from tokenspool.worker.engine.remote.link import Checked, Link
from tokenspool.worker.engine.remote.server import Outage, Refused, ServerFailed, ServerFull
from tokenspool.worker.engine.remote.vllm import Vllm
from tokenspool.worker.tokens import Text

log = logging.getLogger(__name__)

TEXTS_PER_REQUEST = 64  # Few enough to be answered within `--step-timeout`.
TOKENS_HELD = 2**16
PULSE = 0.5  # Seconds between two steps while nothing happens, for the worker's watchdog.


class Item(Answer):
    index: int
    embedding: str = ""  # As base64.
    score: float | None = None


class Items(Answer):
    data: list[Item]


class PoolingLink(Link):
    def __init__(self, probe: Text, *arguments: Any) -> None:
        """`probe` is a text of the model's kind, to test the server with."""
        super().__init__(*arguments)
        self._probe, self.size = probe, 0

    async def check(self, tokenizer: bool = True) -> Checked:
        description = await self.describe()
        try:
            await check_splitting(self.server, self._expected)
            self.size = (await self.pool([self._probe])).shape[1]
        except Refused as refusal:
            raise SetupError(f"refuses a test request: {refusal!s:.200}") from None
        return Checked(description, Capabilities("vllm", {}), tells_load=False)

    async def pool(self, texts: Sequence[Text]) -> Vectors:
        """Only /score takes the two halves of a pair apart, and it takes them as text."""
        assert isinstance(self.server, Vllm)
        route, body = (
            "/v1/embeddings",
            {"input": [text.ids for text in texts], "encoding_format": "base64"},
        )
        if texts[0].pair:
            queries, documents = zip(*(text.pair for text in texts), strict=True)
            route, body = "/score", {"queries": queries, "documents": documents}
        raw = {"model": self.server.served_name, "use_activation": False}
        try:
            items = await asyncio.wait_for(self._http.json(route, Items, body | raw), self.timeout)
            by_index = {each.index: _vector(each) for each in items.data}
            vectors = np.stack([by_index[index] for index in range(len(texts))])
        except TimeoutError:
            raise ServerFailed(f"has not answered {route} in {self.timeout:g} s") from None
        except (KeyError, ValueError):
            raise ServerFailed(f"answered {route} with no usable vector for a text") from None
        if not vectors.size or self.size not in (0, vectors.shape[1]):
            raise ServerFailed(f"answered {route} with vectors of another size")
        return vectors


def _vector(item: Item) -> Vectors:
    if item.score is not None:
        return np.array([item.score], np.float32)
    return np.frombuffer(base64.b64decode(item.embedding, validate=True), "<f4")


class RemotePooler(Pooler):
    capacity = TOKENS_HELD

    def __init__(
        self, loop: asyncio.AbstractEventLoop, link: PoolingLink, checked: Checked
    ) -> None:
        self.size, self.outage = link.size, False
        self._loop, self._link, self._description = loop, link, checked.description
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._finished: list[Finished] = []
        self._recovery: asyncio.Task[None] | None = None

    def add(self, id: str, texts: Sequence[Text], priority: int) -> None:
        self._tasks[id] = self._loop.create_task(self._run(id, texts))

    def abort(self, id: str) -> None:
        if task := self._tasks.pop(id, None):
            task.cancel()
        self._finished = [each for each in self._finished if each.id != id]

    def wait(self, orders: socket) -> None:
        """The event loop runs only here, until there is news."""
        loop = self._loop
        loop.add_reader(orders, loop.stop)
        pulse = loop.call_later(PULSE, loop.stop)
        loop.run_forever()
        pulse.cancel()
        loop.remove_reader(orders)
        if self._recovery and self._recovery.done():
            self._recovery.result()  # Raises SetupError if this worker needs another engine.
            self._recovery, self.outage = None, False

    def step(self) -> list[Finished]:
        finished, self._finished = self._finished, []
        return finished

    async def _run(self, id: str, texts: Sequence[Text]) -> None:
        outcome: Vectors | Fault | Interruption = Interruption.UNAVAILABLE
        try:
            if not self.outage:
                starts = range(0, len(texts), TEXTS_PER_REQUEST)
                parts = [await self._link.pool(texts[at : at + TEXTS_PER_REQUEST]) for at in starts]
                outcome = np.concatenate(parts)
        except Refused as refusal:
            outcome = Fault("unsupported", f"vllm refuses it: {refusal!s:.400}")
        except Outage as outage:
            outcome = Interruption.CRASHED if isinstance(outage, ServerFailed) else outcome
            if not self.outage:
                self.outage, self._recovery = True, self._loop.create_task(self._recover(outage))
        del self._tasks[id]
        self._finished.append(Finished(id, outcome))
        self._loop.stop()

    async def _recover(self, outage: Outage) -> None:
        log.warning("%s %s; its jobs go back to the queue", self._link, outage)
        await asyncio.sleep(PULSE * isinstance(outage, ServerFull))
        if (await self._link.reconnect()).description != self._description:
            raise SetupError(f"{self._link} has come back with another model or context")
        log.info("%s is back", self._link)
