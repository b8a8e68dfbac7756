"""One event loop's connections to Redis. Calls made together share a round trip."""

import asyncio
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from itertools import islice
from typing import Any, cast

from redis import exceptions

from tokenspool.producer.client.wire.connections import Connections
from tokenspool.schemas import ledger
from tokenspool.schemas.codec import decode_chunk
from tokenspool.schemas.errors import RedisUnreachable, SetupError, UnknownJob
from tokenspool.schemas.ledger import failures, keys
from tokenspool.schemas.ledger.address import redact

BLOCK_MS = 2000
PIPELINE_CALLS = 512
PIPELINE_BYTES = 2**20  # So that little is sent twice when a slow link is cut.
STATUS_EVERY = 2.0
POLL_SECONDS, STATUSES_PER_POLL = 0.25, 25  # However many jobs are being waited for.

Entries = list[tuple[int, dict[str, Any]]]  # Chunks, each after its sequence number.


def decode_entries(entries: list[Any]) -> Entries:
    """An entry's era, if it has one, goes into its chunk."""
    return [
        (
            int(id.partition(b"-")[0]),
            decode_chunk(chunk) | {"era": int(era[1])} if era else decode_chunk(chunk),
        )
        for id, (_, chunk, *era) in entries
    ]


def as_map(reply: list[bytes]) -> dict[bytes, bytes]:
    """A hash or a stream's entry, which Redis sends as names and values in turn."""
    return dict(zip(reply[::2], reply[1::2], strict=True))


class Link:
    def __init__(self, url: str, outage_timeout: float) -> None:
        self._url = redact(url)
        self.connections = Connections(url)
        self._outage_timeout = outage_timeout
        self._answered = False  # Whether Redis ever has. If not, the URL may well be wrong.
        self._loaded = self._closed = self._flushing = self._polling = False
        self._outbox: deque[tuple[Sequence[ledger.Call], asyncio.Future[list[Any]]]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        # Each one's job, and when to ask for its status next, in that order.
        self._watched: dict[asyncio.Future[Any], tuple[str, float]] = {}
        self.lost_at: float | None = None  # When Redis stopped answering, if it has.

    async def call(self, call: ledger.Call) -> Any:
        return ledger.accepted(*await self.send(call))

    def send(self, *calls: ledger.Call) -> asyncio.Future[list[Any]]:
        """Calls run in the order they were sent. A failed one has its exception for a reply."""
        replies: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
        if self._closed or not calls:
            replies.set_result([_closed()] * len(calls))
            return replies
        self._outbox.append((calls, replies))
        if not self._flushing:
            self._flushing = True
            self.spawn(self._flush())
        return replies

    async def _flush(self) -> None:
        taken: list[tuple[int, asyncio.Future[list[Any]]]] = []
        try:
            while self._outbox:
                taken, pipeline, size = [], list[ledger.Call](), 0
                while self._outbox and len(pipeline) < PIPELINE_CALLS and size < PIPELINE_BYTES:
                    calls, future = self._outbox.popleft()
                    if not future.cancelled():
                        taken.append((len(calls), future))
                        pipeline += calls
                        size += sum([len(each) for each in calls[0] if type(each) is bytes])
                replies = iter(await self.exchange(pipeline))
                for count, future in taken:
                    settle(future, [next(replies) for _ in range(count)])
        finally:
            self._flushing = False
            for count, future in taken:
                settle(future, [_closed()] * count)

    async def exchange(self, calls: Sequence[ledger.Call]) -> list[Any]:
        """One round trip on a connection of its own, sent again until Redis is back."""
        redis, pause, failing_since = self.connections.redis, 0.0, None
        while True:
            try:
                if not self._loaded:
                    await ledger.load_async(redis)
                    self._loaded = self._answered = True
                replies = await ledger.execute_async(redis, calls)
            except (exceptions.RedisError, OSError) as error:
                if not failures.is_outage(error):
                    return [self._refusal(error)] * len(calls)
                self.connections.retire()
                self._loaded = False  # What comes back may have an older ledger.
                self._answered |= failures.is_not_now(error)
                # A replica still serves reads, so others' success must not reset this call's clock.
                self.lost_at = self.lost_at or time.monotonic()
                failing_since = failing_since or self.lost_at
                waited = time.monotonic() - failing_since
                # A connection that was only cut gets a second try, however short the timeout.
                if not self._answered or (waited >= self._outage_timeout and (pause or waited > 1)):
                    return [self._unreachable(error)] * len(calls)
                await asyncio.sleep(pause)
                pause = min(2 * pause + 0.05, 1)
            except Exception as error:  # For the callers to raise; this task has nobody to tell.
                return [error] * len(calls)
            else:
                self.lost_at = None
                return replies

    def _unreachable(self, error: Exception) -> RedisUnreachable:
        return RedisUnreachable(f"cannot reach Redis at {self._url}: {failures.describe(error)}")

    def _refusal(self, error: Exception) -> Exception:
        if isinstance(error, exceptions.AuthenticationError):
            return self._unreachable(error)
        return SetupError(f"cannot use Redis at {self._url}: {error}")

    async def about(self, function: str, id: str) -> ledger.Status:
        """Call `status`, `cancel` or `release`."""
        return cast(ledger.Status, (await self.call(ledger.call(function, id))).decode())

    async def read(self, id: str) -> Entries:
        """A job's chunks so far."""
        [entries] = await self.send(("XRANGE", keys.stream_key(id), "-", "+"))
        return decode_entries(ledger.accepted(entries))

    async def look(self, id: str, after: int) -> tuple[ledger.Status, Entries]:
        """A job's status, and its chunks so far: all the rest of them, if it is done."""
        read = ("XRANGE", keys.stream_key(id), after + 1, "+")
        # The status comes first, lest the job end in between.
        reply, entries = map(ledger.accepted, await self.send(ledger.call("status", id), read))
        status: ledger.Status = reply.decode()
        if status == "done" and not entries:  # Was it released in between?
            status = await self.about("status", id)
        if status == "unknown":
            causes = "it was never submitted, was released or expired, or Redis lost it"
            raise UnknownJob(f"job {id!r} is unknown: {causes}")
        chunks = decode_entries(entries)
        ended = chunks and "finish_reason" in chunks[-1][1]
        if not after and ((chunks and chunks[0][0] != 1) or (status == "done" and not ended)):
            raise UnknownJob(
                f"job {id!r} has lost chunks: Redis evicted them, or they were deleted"
            )
        return status, chunks

    async def watch(self, id: str, news: asyncio.Future[Any]) -> Any:
        """Wait for news of a job. Gives None if the job turns out to be over or gone without."""
        if self._closed:
            raise _closed()
        self._watched[news] = id, time.monotonic() + STATUS_EVERY
        if not self._polling:
            self._polling = True
            self.spawn(self._poll())
        try:
            return ledger.accepted(await news)
        finally:
            del self._watched[news]

    async def _poll(self) -> None:
        """No news comes of a job that Redis has lost, or that expires while it has no worker."""
        try:
            while self._watched:
                await asyncio.sleep(POLL_SECONDS)
                now, first = time.monotonic(), islice(self._watched.items(), STATUSES_PER_POLL)
                due = {news: id for news, (id, at) in first if at <= now}
                for news, id in due.items():
                    del self._watched[news]
                    self._watched[news] = id, now + STATUS_EVERY
                replies = await self.send(*(ledger.call("status", id) for id in due.values()))
                for news, reply in zip(due, replies, strict=True):
                    if isinstance(reply, Exception):
                        settle(news, reply)
                    elif reply in (b"done", b"unknown"):
                        settle(news, None)
        finally:
            self._polling = False

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self, *last_calls: ledger.Call) -> None:
        if self._answered and self.lost_at is None and (last_calls or self._flushing):
            await asyncio.wait([self.send(*last_calls or [("PING",)])], timeout=2)
        self._closed = True
        for news in self._watched:
            settle(news, _closed())
        for calls, future in self._outbox:
            settle(future, [_closed()] * len(calls))
        while self._tasks:
            # Python 3.11's `wait_for`, which redis-py uses, can swallow a cancellation.
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=0.01)
        await self.connections.close()


def _closed() -> RedisUnreachable:
    return RedisUnreachable("the client was closed")


def settle(future: asyncio.Future[Any], value: object) -> None:
    if not future.done():
        future.set_result(value)
