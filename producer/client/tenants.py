"""Tenants in Redis: their keys, their limits and their usage."""

import asyncio
from collections import Counter
from datetime import date, timedelta
from typing import Any

from tokenspool.producer.client.wire.link import Link, as_map
from tokenspool.schemas import ledger
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.ledger import keys
from tokenspool.schemas.ledger.reports import Usage
from tokenspool.schemas.tenants import ApiKey, Limits

USAGE_DAYS = 400  # How long Redis keeps a day's usage.
_COUNTS = ("jobs", "prompt_tokens", "completion_tokens")


class Tenants:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def exist(self) -> bool:
        """Whether a key was ever made. Revoking the last one must not open the gateways."""
        return bool(await self._link.call(("EXISTS", keys.TENANTS)))

    async def key(self, id: str) -> ApiKey | None:
        stored = await self._link.call(("HGET", keys.API_KEYS, id))
        return stored and ApiKey.from_stored(stored)

    async def keys(self, tenant: str | None = None) -> list[ApiKey]:
        found = map(ApiKey.from_stored, await self._link.call(("HVALS", keys.API_KEYS)))
        chosen = [key for key in found if tenant in (None, key.tenant)]
        return sorted(chosen, key=lambda key: (key.tenant, key.created, key.id))

    async def limits(self, tenant: str) -> Limits:
        stored = await self._link.call(("HGET", keys.TENANTS, tenant))
        return Limits.from_stored(stored) if stored else Limits()

    async def add_key(self, tenant: str, admin: bool, changes: dict[str, Any]) -> str:
        """Returns the secret. A tenant that has keys keeps the limits that are not changed."""
        fresh = Limits(priority="high" if admin else "normal")
        limits = await self.limits(tenant) if await self.keys(tenant) else fresh
        key, secret = ApiKey.new(tenant, admin)
        await self._store(tenant, limits, changes)  # First, so that the key is never without.
        await self._link.call(("HSET", keys.API_KEYS, key.id, key.stored()))
        return secret

    async def change_limits(self, tenant: str, changes: dict[str, Any], reset: bool) -> None:
        await self._keys_of(tenant)
        await self._store(tenant, Limits() if reset else await self.limits(tenant), changes)

    async def revoke(self, tenant: str, id: str | None) -> list[ApiKey]:
        """All its keys, or one. Its limits stay, for the Batches that it has running."""
        revoked = [key for key in await self._keys_of(tenant) if id in (None, key.id)]
        if not revoked:
            raise SetupError(f"{tenant!r} has no key with the id {id!r:.80}; see `keys list`")
        await self._link.call(("HDEL", keys.API_KEYS, *(key.id for key in revoked)))
        return revoked

    async def names(self) -> list[str]:
        return sorted(name.decode() for name in await self._link.call(("HKEYS", keys.TENANTS)))

    async def standing(self, tenants: list[str]) -> list[dict[str, Any]]:
        """Each one's limits, beside its unfinished jobs and its tokens today."""
        tokens: Counter[str | None] = Counter()
        for row in await self.usage(None, None, days=1):
            tokens[row.tenant] += row.prompt_tokens + row.completion_tokens

        async def of(tenant: str) -> dict[str, Any]:
            limits = (await self.limits(tenant)).model_dump(exclude={"format"})
            jobs = await self._link.call(("ZCARD", keys.unfinished_key(tenant)))
            return {"tenant": tenant, "jobs": jobs, "tokens_today": tokens[tenant], **limits}

        return await asyncio.gather(*map(of, tenants))

    async def of_job(self, id: str) -> str | None:
        tenant = await self._link.call(("HGET", keys.record_key(id), "tenant"))
        return tenant.decode() if tenant else None

    async def usage(self, tenant: str | None, model: str | None, days: int) -> list[Usage]:
        """Of the last `days`, by day, tenant and model."""
        rows = []
        for number in await self._link.call(ledger.call("usage_days", days)):
            day = (date(1970, 1, 1) + timedelta(number)).isoformat()
            stored = await self._link.call(("HGETALL", keys.usage_key(number)))
            counts = {field.decode(): int(count) for field, count in as_map(stored).items()}
            # A field is "<count's name> <tenant> <model>", and only a model's name may hold spaces.
            owners = (field.split(" ", 2)[1:] for field in counts if field.startswith("jobs "))
            for whose, served in sorted(owners):
                if tenant in (None, whose) and model in (None, served):
                    totals = (counts[f"{name} {whose} {served}"] for name in _COUNTS)
                    rows.append(Usage(whose or None, served, day, *totals))
        return rows

    async def _keys_of(self, tenant: str) -> list[ApiKey]:
        if not (found := await self.keys(tenant)):
            raise SetupError(f"no tenant named {tenant!r:.80} has a key; see `keys list`")
        return found

    async def _store(self, tenant: str, limits: Limits, changes: dict[str, Any]) -> None:
        changed = Limits.model_validate(limits.model_dump() | changes)
        await self._link.call(("HSET", keys.TENANTS, tenant, changed.stored()))
