"""A worker's connections to Redis, and its calls to the ledger."""

import logging
from typing import Any

import msgpack
from redis import ConnectionPool, Redis, RedisError

from tokenspool.schemas import ledger
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.ledger import failures
from tokenspool.schemas.ledger.address import redact, sync_pool

logger = logging.getLogger(__name__)

RETRY_DELAY = 0.25

# The most that one call carries either way. Leases are renewed between calls, so each must end
# well within a lease on a slow link: this takes 2 s at 1 Mbit/s.
CALL_BYTES = 256 * 1024


def new_pool(url: str) -> ConnectionPool:
    """For Celery too, which would read a URL otherwise than producers do, TLS checks included."""
    return sync_pool(url, socket_timeout=5, socket_connect_timeout=2)


def connect(url: str) -> Redis:
    """A client of a server that answers and can run the ledger, or a SetupError."""
    redis = Redis(connection_pool=new_pool(url))
    try:
        ledger.load(redis)
        ledger.refuse_eviction(redis)
    except RedisError as error:
        if not failures.is_not_now(error):  # That is waited out, as it would be later on.
            cause = failures.describe(error)
            raise SetupError(f"cannot reach Redis at {redact(url)}: {cause}") from None
    return redis


def ask(redis: Redis, function: str, **request: object) -> Any:
    """Call one of the ledger's functions for workers. Strings come back as bytes."""
    # The msgpack in Redis predates `bin`, and Lua's strings are bytes anyway.
    packed = msgpack.packb(request, use_bin_type=False)
    command = ledger.call(f"worker_{function}", packed)
    reply = ledger.accepted(*ledger.execute(redis, [command]))
    if isinstance(reply, list):
        reply, *faults = reply
        for id, cause in zip(faults[::2], faults[1::2], strict=True):
            id, cause = id.decode(errors="replace"), cause.decode(errors="replace")
            logger.error("the ledger's %s failed on job %r: %s", function, id, cause)
    return msgpack.unpackb(reply, raw=True)
