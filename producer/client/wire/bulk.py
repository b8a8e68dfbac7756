"""Jobs that are wanted whole. One read of a NOTIFY stream follows any number of them."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from typing import Any

from tokenspool.producer.client.wire.link import BLOCK_MS, Link, decode_entries, settle
from tokenspool.schemas import ledger
from tokenspool.schemas.chunk import Result, fold
from tokenspool.schemas.errors import QueueFull, QuotaExceeded, RedisFull, UnknownJob
from tokenspool.schemas.formats import FORMAT
from tokenspool.schemas.ledger import keys
from tokenspool.schemas.submission import SubmitOptions

DEFAULT_WINDOW = 1024  # Jobs in flight: enough to keep several GPUs busy.
TRIM_EVERY = 1000
# Nobody reads these jobs as they run, so chunks matter only as the points where a takeover goes on.
CHUNK_SECONDS = 2
# Long, since a caller may block the event loop. If it does for longer, its jobs are sent again.
LEASE_SECONDS = 30
BRIEF_MS = 100


class Bulk:
    """Jobs that an earlier process submitted under the same name are followed just as well."""

    def __init__(
        self, link: Link, name: str, *, resumable: bool = True, format: int = FORMAT
    ) -> None:
        """Unless they are `resumable`, the jobs are cancelled if this process is killed."""
        self._key = keys.done_key(name)
        self._link = link
        self._name = name
        self._lease = None if resumable else LEASE_SECONDS
        self._format = format
        self._options: dict[str, Any] = {"notify": name, "caller": name, "lease": self._lease}
        self._options |= {"group": name, "interval": CHUNK_SECONDS}
        self._endings: dict[bytes, asyncio.Future[Any]] = {}
        self._listening = self._used = self._in_brief = False
        self._accepted = 0
        self._turn = asyncio.Lock()

    async def run(self, model: str, id: str, payload: bytes, options: SubmitOptions) -> Result:
        """Submit a job, unless it is there already, and wait for it. It is not released.

        If Redis loses it, it is sent again. The jobs that name no group are in one of our own.
        """
        call = self._submission(model, id, payload, options)
        while True:
            try:
                return await self._run_once(id, call)
            except UnknownJob:  # It may also have expired while this machine slept.
                await self.discard([id], cancel=True)  # Its record may be there without its chunks.

    async def run_brief(
        self, model: str, id: str, payload: bytes, options: SubmitOptions
    ) -> Result:
        """As `run`, for a job of one chunk. While it is alone, that is as a rule one round trip."""
        if not (self._in_brief or self._endings):
            self._in_brief = self._used = True
            call = self._submission(model, id, payload, options)
            stream = keys.stream_key(id)
            wait = ("XREAD", "BLOCK", BRIEF_MS, "STREAMS", stream, 0)
            try:
                *_, read = await self._link.exchange([call, wait, ("XRANGE", stream, "-", "+")])
            finally:
                self._in_brief = False
            chunks = [chunk for _, chunk in decode_entries(read)] if isinstance(read, list) else []
            if chunks and "finish_reason" in chunks[-1]:
                if not self._endings:
                    self._link.send(("DEL", self._key))  # Nobody has read the news of its end.
                return fold(id, chunks)
        return await self.run(model, id, payload, options)

    async def unfinished(self) -> list[str]:
        """The ids of this name's jobs that have not ended, whichever process sent them."""
        ids = await self._link.call(("SMEMBERS", keys.caller_key(self._name)))
        return [id.decode() for id in ids]

    def _submission(
        self, model: str, id: str, payload: bytes, options: SubmitOptions
    ) -> ledger.Call:
        return ledger.submit(model, id, payload, self._format, **self._options | options)

    async def _run_once(self, id: str, call: ledger.Call) -> Result:
        ending = self._expect(id)
        try:
            fresh = await self._submit(call) == b"queued"
            self._accepted += 1
            try:
                if fresh:
                    await self._link.watch(id, ending)
                    # As a rule the job is done now, and its last chunk says so.
                    entries = await self._link.read(id)
                    if entries and entries[0][0] == 1 and "finish_reason" in entries[-1][1]:
                        return fold(id, [chunk for _, chunk in entries])
                while True:
                    status, entries = await self._link.look(id, 0)
                    if status == "done":
                        return fold(id, (chunk for _, chunk in entries))
                    if ending.done():  # The news was of an earlier job with this id.
                        ledger.accepted(ending.result())
                        ending = self._expect(id)
                    else:
                        await self._link.watch(id, ending)
            finally:
                self._accepted -= 1
        finally:
            self._endings.pop(id.encode(), None)

    def discard(self, ids: Iterable[str], cancel: bool) -> asyncio.Future[list[Any]]:
        """Release the jobs. It happens whether or not the caller waits."""
        functions = ("cancel", "release") if cancel else ("release",)
        calls = [ledger.call(function, id) for id in ids for function in functions]
        return asyncio.shield(self._link.send(*calls))

    def cleanup_calls(self) -> list[ledger.Call]:
        return [("DEL", self._key)] if self._used else []

    async def _submit(self, call: ledger.Call) -> Any:
        """A full queue is waited out, and so is a full Redis while our own jobs can free some.

        A tenant's tokens for the day are not waited for, since that could take hours.
        """
        if not self._turn.locked():
            with contextlib.suppress(QueueFull):
                return await self._link.call(call)
        async with self._turn:
            idle_tries = 0
            while True:
                try:
                    return await self._link.call(call)
                except QueueFull as error:
                    if isinstance(error, QuotaExceeded) and error.retry_after > 1:
                        raise
                    # The last of them take a moment to be released.
                    idle_tries = 0 if self._accepted else idle_tries + 1
                    if isinstance(error, RedisFull) and idle_tries > 30:
                        raise
                await asyncio.sleep(0.1)

    def _expect(self, id: str) -> asyncio.Future[Any]:
        ending = self._endings[id.encode()] = asyncio.get_running_loop().create_future()
        if not self._listening:
            self._listening = self._used = True
            self._link.spawn(self._listen())
        return ending

    async def _listen(self) -> None:
        cursor, untrimmed, renewed = b"0", 0, time.monotonic()
        try:
            while self._endings:
                if self._lease and time.monotonic() - renewed > 1:
                    self._link.send(ledger.call("renew", self._name, self._lease))
                    renewed = time.monotonic()
                wait = ("XREAD", "COUNT", 1, "BLOCK", BLOCK_MS, "STREAMS", self._key, cursor)
                read = ("XRANGE", self._key, b"(" + cursor, "+")
                replies = await self._link.exchange([wait, read])
                if failures := [reply for reply in replies if isinstance(reply, Exception)]:
                    while self._endings:
                        settle(self._endings.popitem()[1], failures[0])
                    return
                for cursor, (_, id, *_) in replies[1]:  # noqa: B007
                    untrimmed += 1
                    if ending := self._endings.pop(id, None):
                        settle(ending, None)
                if not self._endings:
                    await self._link.send(("DEL", self._key))
                    cursor = b"0"
                elif untrimmed >= TRIM_EVERY:
                    self._link.send(("XTRIM", self._key, "MINID", cursor))
                    untrimmed = 0
        finally:
            self._listening = False
