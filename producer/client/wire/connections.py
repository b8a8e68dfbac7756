"""A client's connections: redis-py's own, made to outlast a slow link and a failover."""

import asyncio
import math
from collections.abc import Iterable
from typing import Any

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection

from tokenspool.schemas.ledger.address import async_pool, close_async_pool

SILENCE = 15  # Seconds in which no byte moves, after which a connection counts as dead.
WRITE_BYTES = 256 * 1024
SLOWEST_LINK = 1_000_000 / 8  # Bytes a second.


class Connections:
    def __init__(self, url: str) -> None:
        self._pool = async_pool(
            url,
            socket_timeout=SILENCE,
            socket_connect_timeout=3,
            encoding_errors="surrogatepass",  # A bad id fails its own call, not a pipeline.
        )
        # Which class the URL calls for (TCP, TLS, a Unix socket, Sentinel) is known only now.
        self._class: Any = type("Connection", (_Connection, self._pool.connection_class), {})
        self._pool.connection_class = self._class
        self.redis = Redis(connection_pool=self._pool)
        self.redis.response_callbacks.clear()

    @property
    def opened(self) -> int:
        """How many have been. A new one may have reached a Redis that has lost some writes."""
        return int(self._class.opened)

    def retire(self) -> None:
        """Have each connection opened afresh at its next use. Calls under way are left alone."""
        self._class.current_generation += 1

    async def close(self) -> None:
        await close_async_pool(self._pool)


class _Connection(AbstractConnection):
    """redis-py allows `socket_timeout` for a whole write or a whole reply, so on a slow link a
    large one would be sent again for ever. Here the timeout starts afresh whenever bytes move."""

    current_generation = opened = 0
    _generation = 0
    _travel_seconds = 0.0  # How long what was just written may yet spend in buffers, unseen by us.
    _deadline: asyncio.Timeout | None = None  # While a reply is being read.

    async def connect(self) -> None:
        """The pool calls this before each use."""
        if self._generation != self.current_generation:
            self._generation = self.current_generation
            await self.disconnect(nowait=True)
        await super().connect()  # type: ignore[no-untyped-call]

    async def _connect(self) -> None:
        await super()._connect()  # type: ignore[no-untyped-call, safe-super]
        type(self).opened += 1
        reader: Any = self._reader
        feed_data = reader.feed_data

        def feed_and_extend_deadline(data: bytes) -> None:
            if self._deadline and (limit := self._silence()) and not self._deadline.expired():
                self._deadline.reschedule(asyncio.get_running_loop().time() + limit)
            feed_data(data)

        reader.feed_data = feed_and_extend_deadline

    async def send_packed_command(
        self, command: bytes | str | Iterable[bytes], check_health: bool = True
    ) -> None:
        assert not isinstance(command, bytes | str), "redis-py packs commands as lists"
        data = b"".join(command)
        self._travel_seconds = len(data) / SLOWEST_LINK
        for start in range(0, len(data), WRITE_BYTES):
            part = data[start : start + WRITE_BYTES]
            await super().send_packed_command(part, check_health and not start)

    async def read_response(self, *args: Any, **options: Any) -> Any:
        options["timeout"] = math.inf
        try:
            async with asyncio.timeout(self._silence()) as self._deadline:
                return await super().read_response(*args, **options)
        except TimeoutError:
            raise exceptions.TimeoutError(f"no answer for {self.socket_timeout:g} s") from None
        finally:
            self._deadline = None

    def _silence(self) -> float | None:
        return self.socket_timeout + self._travel_seconds if self.socket_timeout else None
