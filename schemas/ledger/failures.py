"""What an error from Redis means. Workers, clients, the gateway and `run` all go by this.

- An *outage* passes by itself: a cut, a restart, a failover, a full disk. The caller drops its
  connections, which may lead to a primary that has become a replica, and sends the call again.
- A *refusal* stands until somebody changes something: a full queue, a wrong password, an ACL.
- Anything else is a *bug*, or damage to our keys. It is reported as a `LedgerError`.
"""

import redis.asyncio.sentinel
import redis.sentinel
from redis import exceptions

from tokenspool.schemas.errors import (
    InvalidJob,
    JobConflict,
    LedgerError,
    QueueFull,
    QuotaExceeded,
    RedisFull,
    SetupError,
    TokenspoolError,
)

CALL_ERRORS = (exceptions.RedisError, TokenspoolError)  # All that a call to the ledger may raise.

# Redis answers, but cannot serve now. redis-py has types for some of these replies, and leaves the
# others' code as the first word of their text.
_NOT_NOW_TYPES = (exceptions.BusyLoadingError, exceptions.ReadOnlyError, exceptions.MasterDownError)
_NOT_NOW_CODES = {"BUSY", "MISCONF", "NOREPLICAS", "UNBLOCKED"}
_NO_ANSWER_TYPES = (exceptions.ConnectionError, exceptions.TimeoutError, OSError)
_NO_PRIMARY_TYPES = (redis.sentinel.MasterNotFoundError, redis.asyncio.sentinel.MasterNotFoundError)
_LEDGER_CODES: dict[str, type[TokenspoolError]] = {
    "CONFLICT": JobConflict,
    "FULL": QueueFull,
    "INVALID": InvalidJob,
    "TOOLARGE": InvalidJob,
}


def is_outage(error: object) -> bool:
    if isinstance(error, exceptions.AuthenticationError):
        return False
    return isinstance(error, _NO_ANSWER_TYPES) or is_not_now(error)


def is_not_now(error: object) -> bool:
    """Whether it is an outage in which Redis did answer, so its address is known to be good."""
    if isinstance(error, _NOT_NOW_TYPES):
        return True
    return isinstance(error, exceptions.ResponseError) and _code(error) in _NOT_NOW_CODES


def describe(error: BaseException) -> str:
    if isinstance(error, _NO_PRIMARY_TYPES):
        # Some versions of redis-py put each sentinel's password in this error's text.
        return "no sentinel knows a live primary of that name, or none accepts sentinel_password"
    return str(error)


def from_reply(error: exceptions.ResponseError) -> TokenspoolError:
    """Our own error for a reply that is no outage."""
    if isinstance(error, exceptions.OutOfMemoryError):
        return RedisFull("Redis is out of memory (maxmemory), and takes no new jobs for now")
    if isinstance(error, exceptions.NoPermissionError):
        return SetupError(f"Redis refused a call: {error}")
    return from_text(str(error))


def from_text(reply: str) -> TokenspoolError:
    code, _, message = reply.partition(" ")
    if code == "QUOTA":
        seconds, _, message = message.partition(" ")
        return QuotaExceeded(message, int(seconds))
    if code == "FORBIDDEN":
        return InvalidJob(message, "forbidden")
    if kind := _LEDGER_CODES.get(code):
        return kind(message)
    return LedgerError(f"a call to the ledger failed in Redis: {reply}")


def _code(error: exceptions.ResponseError) -> str:
    return str(error).partition(" ")[0]
