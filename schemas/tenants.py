"""Tenants, their limits and their API keys, as Redis stores them: one JSON object for each."""

import hashlib
import secrets
import time
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.submission import Name, Priority, TenantName

SECRET_PREFIX = "tsk_"  # So that a scanner for leaked secrets can be told what to look for.

Quota = Annotated[int, Field(ge=1, lt=2**53)]


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format: Literal[1] = 1

    def stored(self) -> str:
        return self.model_dump_json(exclude_none=True)

    @classmethod
    def from_stored(cls, stored: bytes) -> Self:
        try:
            return cls.model_validate_json(stored)
        except ValidationError:
            raise SetupError("a key in Redis is damaged, or is from a newer tokenspool") from None


class Limits(_Stored):
    """They hold for all of a tenant's keys together. ledger/lua/tenants.lua enforces them."""

    priority: Priority = "normal"  # The highest that it may ask for.
    max_jobs: Quota | None = None  # Queued and running.
    tokens_per_day: Quota | None = None  # Of prompts and completions, by the day in UTC.
    models: list[Name] | None = None  # None allows all.


class ApiKey(_Stored):
    tenant: TenantName
    admin: bool
    digest: str  # Of the secret, which is stored nowhere.
    created: int  # Seconds since 1970.

    @classmethod
    def new(cls, tenant: str, admin: bool) -> tuple[Self, str]:
        """A key and its secret."""
        secret, now = SECRET_PREFIX + secrets.token_hex(24), int(time.time())
        return cls(tenant=tenant, admin=admin, digest=digest_of(secret), created=now), secret

    @property
    def id(self) -> str:
        return key_id(self.digest)


def digest_of(secret: str) -> str:
    """A secret has 192 random bits, so a slow hash would make it no harder to guess."""
    return hashlib.sha256(secret.encode()).hexdigest()


def key_id(digest: str) -> str:
    return digest[:16]
