"""The gateway's way to Redis."""

import asyncio
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from tokenspool.producer.client.async_client import AsyncClient, new_id
from tokenspool.schemas.errors import ApiError, RedisFull, RedisUnreachable, TokenspoolError

REQUEST_PATIENCE = 1.0
READER_PATIENCE = 30.0
LEASE = 10.0  # Seconds after a gateway's death in which its requests' jobs are cancelled.
WORKERS_RETURN_WITHIN = 5.0  # Seconds after an outage, which has taken them off Redis's list.


class Spool:
    """A new request hears at once that Redis is down. One under way rides out a restart."""

    def __init__(self, url: str, expected_models: Iterable[str] = ()) -> None:
        self.name = new_id()  # As the caller of its requests' jobs.
        self._expected = set(expected_models)
        self.client = AsyncClient(url, patience=REQUEST_PATIENCE)
        self.reader = AsyncClient(url, patience=READER_PATIENCE)
        self._failed_at = -math.inf
        self._retries: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for retry in self._retries:
            retry.cancel()
        await self.client.close()
        await self.reader.close()

    async def check(self) -> None:
        """Raises unless jobs can be submitted. A replica or a full Redis still answers reads."""
        try:
            await self.client.ping()
        except RedisFull as error:
            raise ApiError(str(error), "redis_unavailable") from None

    async def discard(self, id: str) -> None:
        """Cancel and delete a job that nobody will read. In an outage, that waits for Redis."""
        try:
            await self._discard(id)
        except RedisUnreachable:
            retry = asyncio.create_task(self._discard_after_outage(id))
            self._retries.add(retry)
            retry.add_done_callback(self._retries.discard)

    async def _discard(self, id: str) -> None:
        handle = self.client.job(id)
        if await handle.release() in ("queued", "running"):
            await handle.cancel()
            await handle.release()

    async def _discard_after_outage(self, id: str) -> None:
        while True:
            await asyncio.sleep(REQUEST_PATIENCE)
            with suppress(RedisUnreachable):
                return await self._discard(id)

    async def tick(self) -> None:
        """Call it every second. It is also how we learn of an outage that no request has met."""
        try:
            await self.client.renew(self.name, LEASE)
            await self.client.expire_overdue()
        except TokenspoolError:  # Requests and the health check report it.
            self._failed_at = time.monotonic()

    async def models(self) -> list[str]:
        """The names that live workers serve, and those that are expected."""
        overview = await self.client.overview()
        return sorted({name for name, model in overview.items() if model.workers} | self._expected)

    async def accepted_models(self) -> list[str]:
        """Also those that lately had a worker, since one may be on its way."""
        return sorted({*await self.client.served_models(), *await self.models()})

    async def require(self, model: str) -> None:
        """A job for a model that nobody serves, or is likely to, would wait for ever."""
        if model in await self.client.served_models():
            return
        models = await self.models()
        if model not in models:
            if time.monotonic() - self._failed_at < WORKERS_RETURN_WITHIN:
                # A 404 would tell the caller not to try again.
                raise ApiError("Redis is only just back, and workers with it", "redis_unavailable")
            served = ", ".join(models) or "none"
            message = f'no worker serves the model "{model:.200}"; served now: {served}'
            raise ApiError(message, "model_not_found", "model")
