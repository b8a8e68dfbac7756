"""Calling the ledger, the Redis function library in ledger.lua, from sync or asyncio code.

Every call is safe to send again, so a caller may retry after any connection error.
"""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from redis.exceptions import OutOfMemoryError, ResponseError

from tokenspool.schemas.bundles import Bundles, left_out
from tokenspool.schemas.bundles import Call as Call
from tokenspool.schemas.errors import (
    InvalidJob,
    JobConflict,
    QueueFull,
    RedisFull,
    SetupError,
    TokenspoolError,
)

if TYPE_CHECKING:
    from redis import Redis
    from redis.asyncio import Redis as AsyncRedis

Priority = Literal["high", "normal", "low"]
Status = Literal["queued", "running", "done", "unknown"]

VERSION = 4
EDITION = 2  # Of the job fields that this release knows. ledger.lua says which fields came when.


def call(function: str, *arguments: str | bytes | float) -> Call:
    """The Redis command for one function: `call("status", id)`."""
    return ("FCALL", f"tokenspool_{function}", 0, *arguments)


def submit(
    model: str,
    id: str,
    payload: bytes,
    *,
    priority: Priority = "normal",
    notify: str | None = None,
    expires: float | None = None,
    interval: float | None = None,
) -> Call:
    command = call("submit", model, id, payload, "PRIORITY", priority)
    for name, value in {"NOTIFY": notify, "EXPIRES": expires, "INTERVAL": interval}.items():
        if value is not None:
            command += (name, value)
    return command


@functools.cache
def source() -> str:
    return Path(__file__).with_suffix(".lua").read_text(encoding="utf-8")


def load(redis: "Redis") -> None:
    """Load the library if it is missing or older than ours."""
    [version] = _send(redis, [call("version")])
    if _is_outdated(version):
        _check_loaded(version, *_send(redis, [_load_call()]))


async def load_async(redis: "AsyncRedis") -> None:
    [version] = await _send_async(redis, [call("version")])
    if _is_outdated(version):
        _check_loaded(version, *await _send_async(redis, [_load_call()]))


def execute(redis: "Redis", calls: Sequence[Call]) -> list[Any]:
    """Send the calls in one round trip. A refused call has its exception in place of a reply."""
    replies = _send(redis, calls)
    if any(map(_needs_loading, replies)):
        load(redis)
        replies = _send(redis, calls)
    return [_refusal(reply) if isinstance(reply, ResponseError) else reply for reply in replies]


async def execute_async(redis: "AsyncRedis", calls: Sequence[Call]) -> list[Any]:
    bundles = Bundles(calls)
    replies = bundles.unpack(await _send_async(redis, bundles.calls))
    if any(map(_needs_loading, replies)):
        await load_async(redis)
        # One by one, since a full Redis keeps an older library, which may know no bundles.
        replies = await _send_async(redis, calls)
    elif reads := [call for call, reply in zip(calls, replies, strict=True) if left_out(reply)]:
        late = iter(await _send_async(redis, reads))
        replies = [next(late) if left_out(reply) else reply for reply in replies]
    return [_refusal(reply) if isinstance(reply, ResponseError) else reply for reply in replies]


def accepted(reply: Any) -> Any:
    """One reply of `execute`, raised if it is a refusal."""
    if isinstance(reply, Exception):
        raise reply
    return reply


def redact(url: str) -> str:
    """A Redis URL that is fit to print, even one whose password holds `@`, `/` or `#`."""
    url = re.sub(r"([?&]\w*password=)[^&]*", r"\1***", url)
    return re.sub(r"(?s)^(\w+://)?+(?!/)([^:@/]*:)?.*@", r"\1\2***@", url)


def _load_call() -> Call:
    return ("FUNCTION", "LOAD", "REPLACE", source())


def _send(redis: "Redis", calls: Sequence[Call]) -> list[Any]:
    pipeline = redis.pipeline(transaction=False)
    for command in calls:
        pipeline.execute_command(*command)
    return pipeline.execute(raise_on_error=False)


async def _send_async(redis: "AsyncRedis", calls: Sequence[Call]) -> list[Any]:
    pipeline = redis.pipeline(transaction=False)
    for command in calls:
        pipeline.execute_command(*command)
    return await pipeline.execute(raise_on_error=False)


def _is_missing(reply: object) -> bool:
    return isinstance(reply, ResponseError) and str(reply).startswith("Function not found")


def _needs_loading(reply: object) -> bool:
    """Redis may come back from a restart with no library, or with one that lacks an option."""
    lacks_option = isinstance(reply, ResponseError) and str(reply).startswith("INVALID the options")
    return lacks_option or _is_missing(reply)


def _is_outdated(version: Any) -> bool:
    if _is_missing(version):
        return True
    if isinstance(version, ResponseError):
        if str(version).startswith("unknown command"):
            raise SetupError("this server has no FCALL; it takes Redis 7.0 or newer, or Valkey")
        raise _refusal(version)
    return bool(version < VERSION)


def _check_loaded(version: object, reply: object) -> None:
    if isinstance(reply, OutOfMemoryError):
        # A full Redis takes no new job, and an older library is enough to finish those it has.
        if _is_missing(version):
            raise _refusal(reply)
    elif isinstance(reply, ResponseError):
        raise SetupError(f"cannot load tokenspool's functions into Redis: {reply}")


def _refusal(error: ResponseError) -> TokenspoolError:
    if isinstance(error, OutOfMemoryError):
        return RedisFull("Redis is out of memory (maxmemory), and takes no new jobs for now")
    code, _, cause = str(error).partition(" ")
    match code:
        case "CONFLICT":
            return JobConflict(cause)
        case "FULL":
            return QueueFull(cause)
        case "TOOLARGE" | "INVALID":
            return InvalidJob(cause)
    return SetupError(f"Redis refused a call: {error}")
