"""The Redis names that Python uses directly. The whole layout is in lua/common.lua."""

import re
from typing import SupportsIndex

PREFIX = "tokenspool:"
TENANTS, API_KEYS = f"{PREFIX}tenants", f"{PREFIX}keys"

Cursor = SupportsIndex | str | bytes


def read_cursor(cursor: Cursor) -> tuple[int, int | None]:
    """A chunk's number and era, from a cursor such as "3-0". A bare number tells no era."""
    text = cursor.decode(errors="replace") if isinstance(cursor, bytes) else str(cursor)
    match = re.fullmatch(r"([0-9]{1,19})(?:-([0-9]{1,10}))?", text)
    if not match or int(match[1]) >= 2**63:
        raise ValueError(f'after is 0, a chunk\'s seq or a cursor like "3-0", not {cursor!r:.60}')
    return int(match[1]), None if match[2] is None else int(match[2])


def record_key(id: str) -> str:
    return f"{PREFIX}job:{id}"


def unfinished_key(tenant: str) -> str:
    return f"{PREFIX}unfinished:{tenant}"


def usage_key(day: int) -> str:
    return f"{PREFIX}usage:{day}"


def stream_key(id: str) -> str:
    return f"{PREFIX}stream:{id}"


def done_key(name: str) -> str:
    return f"{PREFIX}done:{name}"


def pin_key(name: str) -> str:
    return f"{PREFIX}pin:{name}"


def caller_key(name: str) -> str:
    return f"{PREFIX}caller:{name}"


def queue_key(model: str) -> str:
    return f"{PREFIX}queue:{model}"


def list_keys(model: str) -> dict[str, str]:
    """By queue, the lists from which workers pop, the most urgent first."""
    suffixes = {"takeover": "", "high": "\x06\x163", "normal": "\x06\x166", "low": "\x06\x169"}
    return {name: queue_key(model) + suffix for name, suffix in suffixes.items()}


def offers_channel(worker: str) -> str:
    return f"{PREFIX}offers:{worker}"


def cancelled_channel(model: str) -> str:
    return f"{PREFIX}cancelled:{model}"
