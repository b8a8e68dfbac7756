"""The gateway's way to Redis."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

from tokenspool.producer.client.async_client import AsyncClient, AsyncHandle, new_id
from tokenspool.producer.client.tenants import Tenants
from tokenspool.producer.gateway.access import Access
from tokenspool.producer.openai.request import Translation
from tokenspool.producer.openai.targets import Target, target_of
from tokenspool.schemas.errors import (
    ApiError,
    RedisFull,
    RedisUnreachable,
    TokenspoolError,
    UnknownJob,
)

REQUEST_TIMEOUT = 1.0
READER_TIMEOUT = 30.0
CALLER_LEASE = 10.0  # Seconds from a gateway's death until its requests' jobs are cancelled.
MOST_NAMED = 50  # Models, in an error.
WORKERS_RETURN_WITHIN = 5.0  # Seconds after an outage, which has taken them off Redis's list.


class QueueClient:
    """A new request hears at once that Redis is down. One under way rides out a restart."""

    def __init__(self, url: str, expected_models: Iterable[str], *, may_be_keyless: bool) -> None:
        # None until Redis has told whether it has keys.
        self._needs_key = None if may_be_keyless else True
        self.name = new_id()  # As the caller of its requests' jobs.
        self._expected = set(expected_models)
        self.client = AsyncClient(url, patience=REQUEST_TIMEOUT)
        self.reader = AsyncClient(url, patience=READER_TIMEOUT)
        self._failed_at = -math.inf
        self._retries: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for retry in self._retries:
            retry.cancel()
        await self.client.close()
        await self.reader.close()

    @property
    def tenants(self) -> Tenants:
        return Tenants(self.client.link())

    async def needs_key(self) -> bool:
        """Once there has been a key, it stays so, even if Redis should lose its data."""
        if not self._needs_key:
            try:
                self._needs_key = await self.tenants.exist() or bool(self._needs_key)
            except TokenspoolError:
                if self._needs_key is None:
                    raise
        return self._needs_key

    async def check(self) -> None:
        """Raises unless jobs can be submitted. A replica or a full Redis still answers reads."""
        try:
            await self.client.ping()
        except RedisFull as error:
            raise ApiError(str(error), "redis_unavailable") from None

    @asynccontextmanager
    async def submitted(
        self, request: Translation[Any], id: str
    ) -> AsyncIterator[list[AsyncHandle]]:
        """Run the request's jobs. However it ends, none goes on and none is left in Redis."""
        ids = [f"{id}-{index}" for index in range(len(request.jobs))]
        pin = id if len(ids) > 1 else None  # All the choices come from the same weights.
        options: dict[str, Any] = {"pin": pin, "caller": self.name, "lease": CALLER_LEASE}
        options |= request.options
        submits = (
            self.client.submit(job, id=job_id, model=request.model, **options)
            for job, job_id in zip(request.jobs, ids, strict=True)
        )
        try:
            await asyncio.gather(*submits)
            yield [self.reader.job(job_id) for job_id in ids]
        except UnknownJob:
            # The caller never named the job, so a 404 would mislead; sending again is the cure.
            raise ApiError("Redis lost the request's job", "job_lost") from None
        finally:
            # A client's calls run in order, so none of these overtakes its submit.
            await asyncio.shield(self._clean_up(ids, pin))

    async def _clean_up(self, ids: list[str], pin: str | None) -> None:
        await asyncio.gather(*map(self.discard, ids), return_exceptions=True)
        if pin:
            await self.client.unpin(pin)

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
            await asyncio.sleep(REQUEST_TIMEOUT)
            with suppress(RedisUnreachable):
                return await self._discard(id)

    async def tick(self) -> None:
        """Call it every second. It is also how we learn of an outage that no request has met."""
        try:
            await self.client.renew(self.name, CALLER_LEASE)
            await self.client.expire_overdue()
            await self.needs_key()
        except TokenspoolError:  # Requests and the health check report it.
            self._failed_at = time.monotonic()

    async def targets(self, access: Access | None = None) -> list[Target]:
        """The models that live workers serve or that are expected, each before its adapters."""
        workers = [
            (m.model, each) for m in (await self.client.overview()).values() for each in m.workers
        ]
        targets = {
            Target(model, name) for model, each in workers for name in (None, *each.adapters)
        }
        targets.update(map(Target, self._expected))
        usable = (each for each in targets if access is None or access.may_use(each))
        return sorted(usable, key=lambda each: (each.model, each.adapter or ""))

    async def models(self, access: Access | None = None) -> list[str]:
        return sorted({each.model for each in await self.targets(access)})

    async def contexts(self) -> dict[str, int]:
        """For each model that has a live worker, the most tokens that all its workers can hold."""
        models = (await self.client.overview()).values()
        return {m.model: min(each.context for each in m.workers) for m in models if m.workers}

    async def accepted_models(self) -> list[str]:
        """Also those that lately had a worker, since one may be on its way."""
        return sorted({*await self.client.served_models(), *await self.models()})

    async def require(self, model: str, access: Access) -> Target:
        """A job for a model that nobody serves, or is likely to, would wait for ever.

        A model that the caller may not use is refused in the same words as one that is not there.
        """
        if (model in await self.client.served_models()) and access.may_use(Target(model)):
            return Target(model)
        if (target := target_of(model, await self.accepted_models())) and access.may_use(target):
            return target
        loading = [name for name, each in (await self.client.overview()).items() if each.loading]
        if (target := target_of(model, loading)) and access.may_use(target):
            raise ApiError("the model's first worker is still loading it", "model_loading")
        if time.monotonic() - self._failed_at < WORKERS_RETURN_WITHIN:
            # A 404 would tell the caller not to try again.
            raise ApiError("Redis is only just back, and workers with it", "redis_unavailable")
        served = ", ".join(map(str, (await self.targets(access))[:MOST_NAMED])) or "none"
        message = f'no worker serves the model "{model:.200}"; served now: {served}'
        raise ApiError(message, "model_not_found", "model")
