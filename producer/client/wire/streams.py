"""Any number of stream readers on four connections.

XREAD's cost grows with the keys that it names, and it is paid again for each chunk. So the few
streams that are flowing share one blocking read, and the many that have yet to start share others.
"""

import asyncio
import os
from typing import Any

from tokenspool.producer.client.wire.link import BLOCK_MS, Entries, Link, decode_entries, settle
from tokenspool.schemas import ledger
from tokenspool.schemas.ledger import keys

REST_PER_READER = 20e-6  # Between reads, so that a busy poller cannot keep Redis to itself.


class Streams:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._flowing, *self._starting = self._pollers = [_Poller(link) for _ in range(4)]

    async def read(self, id: str, after: int) -> Entries:
        """Wait for the chunks after `after`. Gives none if the job is over or gone."""
        poller = self._flowing if after else min(self._starting, key=lambda each: len(each.readers))
        news = poller.add(keys.stream_key(id).encode(), after)
        try:
            return decode_entries(await self._link.watch(id, news) or [])
        finally:
            poller.readers.pop(news, None)

    def cleanup_calls(self) -> list[ledger.Call]:
        return [("DEL", poller.wake_key) for poller in self._pollers if poller.was_woken]


class _Poller:
    """One blocking XREAD, which also names a stream of its own: writing there wakes it up."""

    def __init__(self, link: Link) -> None:
        self.readers: dict[asyncio.Future[Any], tuple[bytes, int]] = {}
        self.wake_key = f"{keys.PREFIX}wake:{os.urandom(8).hex()}".encode()
        self.was_woken = False
        self._link = link
        self._last_wake_up = b"0"
        self._running = self._blocked = False

    def add(self, key: bytes, after: int) -> asyncio.Future[Any]:
        if self._blocked:
            # If Redis refuses this, as at maxmemory, the reader joins when the read times out.
            wake_up = ("XADD", self.wake_key, "MAXLEN", 1, "*", "wake", "")
            self._link.send(wake_up, ("PEXPIRE", self.wake_key, 2 * BLOCK_MS))
            self._blocked, self.was_woken = False, True
        elif not self._running:
            self._running = True
            self._link.spawn(self._run())
        news = asyncio.get_running_loop().create_future()
        self.readers[news] = key, after
        return news

    async def _run(self) -> None:
        try:
            while self.readers:
                await self._read()
                if self.readers:
                    # Meanwhile, those just served come back for more, and need no wake-up.
                    await asyncio.sleep(0.001 + REST_PER_READER * len(self.readers))
        finally:
            self._running = self._blocked = False

    async def _read(self) -> None:
        cursors: dict[bytes, int] = {}
        for key, after in self.readers.values():
            cursors[key] = min(after, cursors.get(key, after))
        streams: ledger.Call = (self.wake_key, *cursors, self._last_wake_up, *cursors.values())
        self._blocked = True
        [reply] = await self._link.exchange([("XREAD", "BLOCK", BLOCK_MS, "STREAMS", *streams)])
        self._blocked = False
        if isinstance(reply, Exception):
            while self.readers:
                settle(self.readers.popitem()[0], reply)
            return
        arrived = dict(reply or ())
        if self.wake_key in arrived:
            self._last_wake_up = arrived[self.wake_key][-1][0]
        for news, (key, after) in list(self.readers.items()):
            # Entries are numbered without gaps, so a reader further on skips the first few.
            if key in arrived and 0 <= (skipped := after - cursors[key]) < len(arrived[key]):
                del self.readers[news]
                settle(news, arrived[key][skipped:])
