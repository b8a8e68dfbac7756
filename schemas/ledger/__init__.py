"""Calling the ledger, the Redis function library in lua/, from sync or asyncio code.

An outage (see failures.py) is raised as redis-py's own error. Every call is safe to send again.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from redis.exceptions import OutOfMemoryError, ResponseError

from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.formats import FORMAT
from tokenspool.schemas.ledger.bundles import Bundles, left_out
from tokenspool.schemas.ledger.bundles import Call as Call
from tokenspool.schemas.ledger.failures import from_reply, is_not_now
from tokenspool.schemas.tracing import current_traceparent

if TYPE_CHECKING:
    from redis import Redis
    from redis.asyncio import Redis as AsyncRedis

Status = Literal["queued", "running", "done", "unknown"]

VERSION = 9
# Each may use those before it.
_MODULES = (
    *(
        "Events",
        "Index",
        "Tenants",
        "Failures",
        "Weights",
        "Adapters",
        "Queue",
        "Endings",
        "Crashes",
    ),
    *("Submit", "Jobs", "Listing", "Routing", "Leases", "Upkeep"),
)

_GREETING: list[Call] = [("HELLO",), ("FCALL", "tokenspool_version", 0)]
_UNUSABLE_MODES = {
    b"cluster": "this Redis is in cluster mode, but one call of tokenspool's touches many keys; "
    "use a Redis with cluster-enabled no, and Sentinel for failover",
    b"sentinel": "this server is a Redis Sentinel; name it as sentinel://host:port/<primary>",
}


def call(function: str, *arguments: str | bytes | float) -> Call:
    """The Redis command for one function: `call("status", id)`."""
    return ("FCALL", f"tokenspool_{function}", 0, *arguments)


def submit(model: str, id: str, payload: bytes, format: int = FORMAT, **options: Any) -> Call:
    """`options` are those of submission.py. By default, `trace` is OpenTelemetry's current span."""
    options["trace"] = options.get("trace") or current_traceparent()
    command = call("submit", model, id, payload)
    for name, value in options.items():
        if value is not None and value != "":
            command += (name.upper(), value)
    return command if format == FORMAT else (*command, "FORMAT", format)


@functools.cache
def source() -> str:
    """The files of lua/ as one library. Each module runs once, and its table gets its name."""

    def read(name: str) -> str:
        return (Path(__file__).parent / f"lua/{name.lower()}.lua").read_text(encoding="utf-8")

    modules = [f"local {name} = (function()\n{read(name)}end)()" for name in _MODULES]
    return "\n".join(["#!lua name=tokenspool", read("common"), *modules, read("register")])


def load(redis: "Redis") -> None:
    """Load the library if it is missing or older than ours."""
    server, version = _send(redis, _GREETING)
    if _is_outdated(server, version):
        _check_loaded(version, _send(redis, _loading())[0])


def refuse_eviction(redis: "Redis") -> None:
    """Raises SetupError if this Redis, once it is full, would drop jobs or results in silence."""
    try:
        memory = redis.info("memory")
    except ResponseError:  # An ACL may deny INFO.
        return
    if memory.get("maxmemory") and (policy := memory.get("maxmemory_policy")) != "noeviction":
        raise SetupError(
            f"Redis would drop jobs or results when it is full: its maxmemory-policy is {policy};"
            " set it to noeviction"
        )


async def load_async(redis: "AsyncRedis") -> None:
    server, version = await _send_async(redis, _GREETING)
    if _is_outdated(server, version):
        _check_loaded(version, (await _send_async(redis, _loading()))[0])


def execute(redis: "Redis", calls: Sequence[Call]) -> list[Any]:
    """Send the calls in one round trip. A refused call has its exception in place of a reply."""
    replies = _send(redis, calls)
    if any(map(_needs_loading, replies)):
        load(redis)
        replies = _send(redis, calls)
    return [from_reply(reply) if isinstance(reply, ResponseError) else reply for reply in replies]


async def execute_async(redis: "AsyncRedis", calls: Sequence[Call]) -> list[Any]:
    bundles = Bundles(calls)
    replies = bundles.unpack(await _send_async(redis, bundles.calls))
    if any(map(_needs_loading, replies)):
        await load_async(redis)
        replies = bundles.unpack(await _send_async(redis, bundles.calls))
    if reads := [call for call, reply in zip(calls, replies, strict=True) if left_out(reply)]:
        late = iter(await _send_async(redis, reads))
        replies = [next(late) if left_out(reply) else reply for reply in replies]
    return [from_reply(reply) if isinstance(reply, ResponseError) else reply for reply in replies]


def accepted(reply: Any) -> Any:
    """One reply of `execute`, raised if it is a refusal."""
    if isinstance(reply, Exception):
        raise reply
    return reply


def _loading() -> list[Call]:
    return [("FUNCTION", "LOAD", "REPLACE", source()), call("migrate")]


def _send(redis: "Redis", calls: Sequence[Call]) -> list[Any]:
    pipeline = redis.pipeline(transaction=False)
    for command in calls:
        pipeline.execute_command(*command)
    return _unless_outage(pipeline.execute(raise_on_error=False))


async def _send_async(redis: "AsyncRedis", calls: Sequence[Call]) -> list[Any]:
    pipeline = redis.pipeline(transaction=False)
    for command in calls:
        pipeline.execute_command(*command)
    return _unless_outage(await pipeline.execute(raise_on_error=False))


def _unless_outage(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Exception) and is_not_now(reply):
            raise reply
    return replies


def _is_missing(reply: object) -> bool:
    return isinstance(reply, ResponseError) and str(reply).startswith("Function not found")


def _needs_loading(reply: object) -> bool:
    """Redis may come back from a restart with no library, or with one that lacks an option."""
    lacks_option = isinstance(reply, ResponseError) and str(reply).startswith("INVALID the options")
    return lacks_option or _is_missing(reply)


def _is_outdated(server: Any, version: Any) -> bool:
    """From the replies to `_GREETING`. Raises SetupError if the server cannot run the ledger."""
    if not isinstance(server, ResponseError):  # A proxy may not know HELLO.
        facts = server.values() if isinstance(server, dict) else server
        for mode, objection in _UNUSABLE_MODES.items():
            if mode in facts:
                raise SetupError(objection)
    if _is_missing(version):
        return True
    if isinstance(version, ResponseError):
        if str(version).startswith("unknown command"):
            raise SetupError("this server has no FCALL; it takes Redis 7.0 or newer, or Valkey")
        raise from_reply(version)
    return bool(version < VERSION)


def _check_loaded(version: object, reply: object) -> None:
    if isinstance(reply, OutOfMemoryError):
        # A full Redis takes no new job, and the library in its dump can finish those that it has.
        if _is_missing(version):
            raise from_reply(reply)
    elif isinstance(reply, ResponseError):
        raise SetupError(f"cannot load tokenspool's functions into Redis: {reply}")
