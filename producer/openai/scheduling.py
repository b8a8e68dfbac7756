"""The parameters of a request that say when and where its jobs run, and not what they are."""

import hashlib
from dataclasses import dataclass
from typing import Any, get_args

from tokenspool.producer.openai.errors import refusal
from tokenspool.schemas.ledger import MAX_NAME_BYTES, Priority, is_name

_MAX_EXPIRES = 1e9
_TIERS: dict[str, Priority] = {
    "default": "normal",
    "priority": "high",
    "flex": "low",
    "auto": "normal",
    "scale": "normal",
    "fast": "high",
}
TIER_OF: dict[Priority, str] = {"high": "priority", "normal": "default", "low": "flex"}


@dataclass(frozen=True, slots=True)
class Scheduling:
    """Named as the arguments of `Client.submit`."""

    priority: Priority = "normal"
    expires: float | None = None
    group: str | None = None
    affinity: str | None = None


def take_scheduling(rest: dict[str, Any]) -> Scheduling:
    """Take the parameters out of `rest`, or raise `ApiError`."""
    if not isinstance(tier := rest.pop("service_tier", "auto"), str) or tier not in _TIERS:
        raise refusal(f'"service_tier" must be one of {", ".join(_TIERS)}, got {tier!r:.60}')
    if (priority := rest.pop("priority", _TIERS[tier])) not in get_args(Priority):
        raise refusal(f'"priority" must be high, normal or low, got {priority!r:.60}')
    expires = rest.pop("expires", None)
    if expires is not None and not (type(expires) in (int, float) and 0 < expires <= _MAX_EXPIRES):
        raise refusal(f'"expires" must be seconds, above 0 and at most 1e9, got {expires!r:.60}')
    if (group := rest.pop("group", None)) is not None and not is_name(group):
        raise refusal(f'"group" must be 1 to {MAX_NAME_BYTES:,} bytes of text, got {group!r:.60}')
    return Scheduling(priority, expires, group, _affinity(rest.pop("prompt_cache_key", None)))


def _affinity(key: Any) -> str | None:
    """The key is only a hint, so no value is refused: one that is no name goes as its digest."""
    if not key:
        return None
    return key if is_name(key) else hashlib.sha256(ascii(key).encode()).hexdigest()
