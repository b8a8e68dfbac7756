"""Reading a NOTIFY stream through a consumer group, which several processes can share."""

import math
import socket
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any, cast

from tokenspool.producer.client.wire.link import BLOCK_MS, Link, as_map
from tokenspool.schemas import ledger
from tokenspool.schemas.chunk import FinishReason
from tokenspool.schemas.errors import LedgerError
from tokenspool.schemas.ledger.keys import done_key
from tokenspool.schemas.ledger.reports import Notice


class AsyncConsumer:
    """Each notice goes to one of the group's consumers. If that one has not acknowledged it after
    `redeliver_after` seconds, as when it has died, the notice is given out again."""

    def __init__(
        self, link: Callable[[], Link], notify: str, group: str, redeliver_after: float
    ) -> None:
        self._link, self._stream, self._group = link, done_key(notify), group
        self._name, self._idle_ms = socket.gethostname(), math.ceil(redeliver_after * 1000)
        self._pending_from = b"0"  # How far the search for overdue notices has come.

    async def join(self) -> None:
        """Create the group, unless it exists. It starts at the oldest notice that is kept."""
        try:
            await self._link().call(("XGROUP", "CREATE", self._stream, self._group, 0, "MKSTREAM"))
        except LedgerError as error:
            if "BUSYGROUP" not in str(error):
                raise

    async def notices(self, timeout: float | None = None) -> AsyncGenerator[Notice, None]:
        """As they come. It ends once there has been none for `timeout` seconds."""
        patience = math.inf if timeout is None else timeout
        deadline = time.monotonic() + patience
        while True:
            if notice := await self._next(deadline - time.monotonic()):
                yield notice
                deadline = time.monotonic() + patience
            elif time.monotonic() >= deadline:
                return

    async def ack(self, notice: Notice) -> None:
        """Say that the notice has been dealt with. Until then, Redis keeps its job."""
        await self._link().call(("XACK", self._stream, self._group, notice.entry))

    async def _next(self, seconds: float) -> Notice | None:
        """One at a time, since a notice that waited here would soon be overdue."""
        try:
            entries = await self._overdue() or await self._new(seconds)
        except LedgerError as error:
            if "NOGROUP" not in str(error):
                raise
            await self.join()  # Redis has lost it.
            return None
        for entry, flat in entries:
            fields = as_map(flat)
            reason = cast(FinishReason, fields.get(b"finish_reason", b"").decode()) or None
            return Notice(fields[b"id"].decode(), reason, entry.decode())
        return None

    async def _overdue(self) -> list[Any]:
        claim = ("XAUTOCLAIM", self._stream, self._group, self._name, self._idle_ms)
        reply = await self._link().call((*claim, self._pending_from, "COUNT", 1))
        self._pending_from, entries, *_ = reply
        return list(entries)

    async def _new(self, seconds: float) -> list[Any]:
        wait = ("COUNT", 1, "BLOCK", math.ceil(max(min(seconds * 1000, BLOCK_MS), 1)))
        read = ("XREADGROUP", "GROUP", self._group, self._name, *wait, "STREAMS", self._stream, ">")
        streams = ledger.accepted(*await self._link().exchange([read]))
        return list(streams[0][1]) if streams else []
