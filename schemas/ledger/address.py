"""A Redis URL, read in one way for workers, Celery and every client.

redis-py reads `redis://`, `rediss://` and `unix://` itself. This adds, on top of its Sentinel
support, `sentinel://[user:password@]host:port[,host:port]/name[/db]` and `sentinels://` for TLS.
"""

import re
from types import ModuleType
from typing import Any
from urllib.parse import unquote

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.asyncio.sentinel
import redis.retry
import redis.sentinel
from redis.backoff import NoBackoff

from tokenspool.schemas.errors import SetupError

_SENTINEL_URL = re.compile(
    r"sentinel(?P<tls>s?)://(?P<user>[^/?#]*@)?(?P<hosts>[^/?#@]+)"
    r"/(?P<name>[^/?#@]+)(?P<db>/[0-9]*)?(?P<query>\?[^#]*)?"
)
_SENTINEL_PORT = 26379
_SENTINEL_TIMEOUT = 1  # Seconds, after which the next sentinel is asked.
_FORMS = "redis://host:6379, rediss://host:6379, unix:///path or sentinel://host:26379/name"


def redact(url: str) -> str:
    """A Redis URL that is fit to print, even one whose password holds `@`, `/` or `#`."""
    url = re.sub(r"([?&]\w*password=)[^&]*", r"\1***", url)
    return re.sub(r"(?s)^(\w+://)?+(?!/)([^:@/]*:)?.*@", r"\1\2***@", url)


def sync_pool(url: str, **defaults: Any) -> redis.ConnectionPool:
    """Connections to the primary, none of them open yet. The URL's options win over `defaults`."""
    pool: redis.ConnectionPool = _pool(redis, url, defaults)
    return pool


def async_pool(url: str, **defaults: Any) -> redis.asyncio.ConnectionPool:
    pool: redis.asyncio.ConnectionPool = _pool(redis.asyncio, url, defaults)
    return pool


async def close_async_pool(pool: redis.asyncio.ConnectionPool) -> None:
    await pool.disconnect()
    if isinstance(pool, redis.asyncio.sentinel.SentinelConnectionPool):
        for sentinel in pool.sentinel_manager.sentinels:
            await sentinel.aclose()


def _pool(library: ModuleType, url: str, defaults: dict[str, Any]) -> Any:
    """`library` is `redis` or `redis.asyncio`, whose parts have the same names."""
    # RESP2, because kombu reads its socket itself and knows nothing of push messages.
    defaults = {"protocol": 2, **defaults}
    try:
        if parts := _SENTINEL_URL.fullmatch(url):
            pool = _sentinel_pool(library, parts, defaults)
        else:
            pool = library.ConnectionPool(**defaults | _options(library, url))
        pool.connection_class(**pool.connection_kwargs)  # Refuses an option that it does not know.
    except (ValueError, TypeError, redis.RedisError):
        # The cause is left out, as it may quote a part of the password.
        raise SetupError(f"{redact(url)} is not a Redis URL such as {_FORMS}") from None
    return pool


def _options(library: ModuleType, url: str) -> dict[str, Any]:
    options: dict[str, Any] = library.connection.parse_url(url)
    if url.startswith("rediss:"):
        # Before version 6, redis-py checks the certificate but not the name in it.
        options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
    return options


def _sentinel_pool(library: ModuleType, parts: re.Match[str], defaults: dict[str, Any]) -> Any:
    user, db, query = (parts[name] or "" for name in ("user", "db", "query"))
    sentinels = []
    for host in parts["hosts"].split(","):
        options = _options(library, f"redis{parts['tls']}://{user}{host}{db}{query}")
        if "host" not in options:
            raise ValueError("a sentinel has no host")
        sentinels.append((options.pop("host"), options.pop("port", _SENTINEL_PORT)))
    options.pop("connection_class", None)

    tls = {name: value for name, value in options.items() if name.startswith("ssl_")}
    for_sentinels = {
        "username": options.pop("sentinel_username", None),
        "password": options.pop("sentinel_password", None),
        "protocol": 2,
        "socket_timeout": _SENTINEL_TIMEOUT,
        "socket_connect_timeout": _SENTINEL_TIMEOUT,
        "retry": library.retry.Retry(NoBackoff(), 0),
        "ssl": bool(parts["tls"]),
        **tls,
    }
    manager = library.sentinel.Sentinel(sentinels, sentinel_kwargs=for_sentinels)
    return library.sentinel.SentinelConnectionPool(
        unquote(parts["name"]), manager, ssl=bool(parts["tls"]), **defaults | options
    )
