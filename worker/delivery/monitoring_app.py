"""The Celery application through which `celery inspect` and Flower reach a fleet.

It subclasses a part of kombu that is not public, which is why kombu is pinned to a minor version.
"""

from typing import Any

from celery import Celery
from kombu.transport import TRANSPORT_ALIASES
from kombu.transport import redis as kombu_redis
from redis import ConnectionPool

from tokenspool.schemas.ledger.keys import PREFIX
from tokenspool.worker.delivery.connection import new_pool

TASK_NAME = "tokenspool.job"  # As in events.lua.


class _Channel(kombu_redis.Channel):  # type: ignore[misc]
    ack_emulation = False
    global_keyprefix = PREFIX

    def _get_pool(self, asynchronous: bool = False) -> ConnectionPool:
        pool = new_pool(self.connection.client.transport_options["url"]())
        self.keyprefix_fanout = _fanout_prefix(pool)
        return pool


class Transport(kombu_redis.Transport):  # type: ignore[misc]
    Channel = _Channel


def monitoring_app(url: str) -> Any:
    """It reads `url` as every other part of tokenspool does, which kombu would not."""
    # Under the scheme `redis`, Flower would connect by itself and report the length of Celery's
    # lists, which hold only the next few jobs of a queue.
    TRANSPORT_ALIASES["tokenspool"] = f"{__name__}:Transport"
    app = Celery("tokenspool", fixups=[], set_as_current=False)
    app.conf.update(
        broker_url="tokenspool://",
        broker_transport="tokenspool",
        # As a function, so that no report of the configuration shows a password.
        broker_transport_options={"url": lambda: url},
        accept_content=["json"],
    )
    return app


def channel(pool: ConnectionPool, exchange: str) -> str:
    """The Redis channel on which kombu broadcasts for one of Celery's exchanges."""
    return f"{PREFIX}{_fanout_prefix(pool)}{exchange}"


def _fanout_prefix(pool: ConnectionPool) -> str:
    """All of a server's databases share its channels."""
    return f"/{pool.connection_kwargs.get('db', 0)}."
