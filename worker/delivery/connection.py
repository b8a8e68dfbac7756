"""A worker's connections to Redis, and its calls to the ledger."""

import contextlib
import logging
from typing import Any

import msgpack
from redis import ConnectionPool, Redis, RedisError, ResponseError
from redis.connection import parse_url

from tokenspool.schemas import ledger
from tokenspool.schemas.errors import SetupError, TokenspoolError

logger = logging.getLogger(__name__)

# A worker rides these out, whatever their cause: a restart, a cut, a failover, a full disk.
OUTAGES = (RedisError, TokenspoolError)
RETRY_DELAY = 0.25

# RESP2, because kombu reads its socket itself and knows nothing of push messages.
_DEFAULTS = {"socket_timeout": 5, "socket_connect_timeout": 2, "protocol": 2}


def connection_options(url: str) -> dict[str, Any]:
    """For Celery too, which would read a URL otherwise than producers do, TLS checks included."""
    return {**_DEFAULTS, **parse_url(url)}


def connect(url: str) -> Redis:
    """A client on a server that has the ledger, or a SetupError."""
    try:
        redis = Redis(connection_pool=ConnectionPool(**connection_options(url)))
        ledger.load(redis)
    except (ValueError, TypeError):
        # The cause is left out, as it may quote a part of the password.
        raise SetupError(
            f"{ledger.redact(url)} is not a valid redis://, rediss:// or unix:// URL"
        ) from None
    except RedisError as error:
        raise SetupError(f"cannot reach Redis at {ledger.redact(url)}: {error}") from None
    _warn_of_eviction(redis)
    return redis


def _warn_of_eviction(redis: Redis) -> None:
    with contextlib.suppress(ResponseError):  # An ACL may deny INFO.
        memory = redis.info("memory")
        if memory.get("maxmemory") and memory.get("maxmemory_policy") != "noeviction":
            logger.warning(
                "Redis may drop jobs or results when it is full: its maxmemory-policy is %s; "
                "set it to noeviction",
                memory.get("maxmemory_policy"),
            )


def ask(redis: Redis, function: str, **request: object) -> Any:
    """Call one of the ledger's functions for workers. Strings come back as bytes."""
    # The msgpack in Redis predates `bin`, and Lua's strings are bytes anyway.
    packed = msgpack.packb(request, use_bin_type=False)
    command = ledger.call(f"worker_{function}", packed, ledger.EDITION)
    return msgpack.unpackb(ledger.accepted(*ledger.execute(redis, [command])), raw=True)
