"""A gateway's share of the batches: it leases those that nobody feeds, and runs their feeds."""

import asyncio
import logging
import sqlite3
import time
from contextlib import suppress
from typing import NamedTuple, Self

from tokenspool.producer.client.wire.link import Link
from tokenspool.producer.gateway.batches.feed import Feed, error_entry
from tokenspool.producer.gateway.batches.records import BatchRecord, Ending, new_id
from tokenspool.producer.gateway.batches.settings import BatchSettings
from tokenspool.producer.gateway.batches.store import Store
from tokenspool.producer.gateway.queue_client import READER_TIMEOUT, REQUEST_TIMEOUT, QueueClient
from tokenspool.schemas.errors import ApiError, TokenspoolError

log = logging.getLogger(__name__)

TICK = 1.0  # Seconds between renewals. A lease lasts five.
MAX_FEEDS = 16  # Each holds a window of lines in memory.
TURN_SECONDS = 60  # With more batches than that, one that has been fed this long makes way.


class _Running(NamedTuple):
    task: asyncio.Task[None]
    ending: Ending | None
    since: float


class Feeder:
    """Feeds while it is entered. `store` is for requests, which hear of an outage at once."""

    def __init__(self, url: str, queue: QueueClient, settings: BatchSettings) -> None:
        self.settings = settings
        self.store = Store(Link(url, REQUEST_TIMEOUT))
        self._feeds_store = Store(Link(url, READER_TIMEOUT))
        self._queue = queue
        self._owner = new_id("gateway-")
        self._running: dict[str, _Running] = {}  # By batch id, the longest running first.
        self._woken = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._ticking = asyncio.create_task(self._tick_for_ever())
        return self

    async def __aexit__(self, *_: object) -> None:
        """The batches' jobs go on, and the next gateway need not wait for the leases to end."""
        tasks = [self._ticking, *(each.task for each in self._running.values())]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        if self._running:
            with suppress(TokenspoolError, TimeoutError):
                await asyncio.wait_for(self.store.hand_back(self._owner, self._running), TICK)
        await self.store.link.close()
        await self._feeds_store.link.close()

    def wake(self) -> None:
        """A batch has been created or cancelled, and need not wait for the next tick."""
        self._woken.set()

    async def _tick_for_ever(self) -> None:
        while True:
            self._woken.clear()
            with suppress(TokenspoolError):  # Requests and the health check report it.
                await self._tick()
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK):
                    await self._woken.wait()

    async def _tick(self) -> None:
        # A feed that has met an error is not renewed, so any gateway can try again in a while.
        running = self._running = {
            id: each for id, each in self._running.items() if not each.task.done()
        }
        turn_is_over = any(
            time.monotonic() - each.since > TURN_SECONDS for each in running.values()
        )
        room = max(MAX_FEEDS - len(running), int(turn_is_over))
        leased = {batch.id: batch for batch in await self.store.renew(self._owner, running, room)}
        for id in list(running):
            # A feed that is started afresh winds a batch down just as one that takes it over does.
            if id not in leased or leased[id].ending != running[id].ending:
                running.pop(id).task.cancel()
        for id, batch in leased.items():
            if id not in running:
                task = asyncio.create_task(self._feed(batch))
                running[id] = _Running(task, batch.ending, time.monotonic())
        if len(running) > MAX_FEEDS:
            running.pop(longest := next(iter(running))).task.cancel()
            await self.store.hand_back(self._owner, [longest])

    async def _feed(self, batch: BatchRecord) -> None:
        try:
            await Feed(self._feeds_store, batch, self._queue.accepted_models).run()
        except* (TokenspoolError, OSError, sqlite3.OperationalError) as errors:
            log.warning("%s pauses for a few seconds: %s", batch.id, _first(errors))
        except* Exception:
            log.exception("%s failed", batch.id)
            error = ApiError("the gateway failed; its log has the cause", "internal_error")
            with suppress(TokenspoolError):
                await self.store.finish(batch.id, [error_entry(error)])


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
