"""A worker's answers to Celery's remote control, in terms of jobs.

Celery's own handlers would describe the intake, whose one task only passes ids along. They would
also let any caller shut the worker down or point it at another queue. So these replace them.
"""

import json
import logging
import os
import resource
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

from kombu import Exchange, Producer, Queue
from kombu.pidbox import Node
from redis import Redis

from tokenspool.schemas import ledger
from tokenspool.schemas.errors import first_line
from tokenspool.schemas.ledger.address import redact
from tokenspool.schemas.ledger.keys import PREFIX, queue_key
from tokenspool.worker.delivery.leases import Leases
from tokenspool.worker.delivery.monitoring_app import TASK_NAME, channel, monitoring_app
from tokenspool.worker.handoff import PRIORITY_NAMES
from tokenspool.worker.settings import WorkerSettings

logger = logging.getLogger(__name__)


class Control(Node):  # type: ignore[misc]
    """It runs in the thread of notices.py, and only reads the dispatcher's state."""

    def __init__(self, redis: Redis, model: str, settings: WorkerSettings, leases: Leases) -> None:
        self._app = monitoring_app(settings.redis)
        super().__init__(f"tokenspool@{leases.name}", mailbox=self._app.control.mailbox)
        self.commands = channel(redis.connection_pool, self.mailbox.exchange.name)
        self._events = channel(redis.connection_pool, self._app.conf.event_exchange)
        self._redis, self._model, self._settings = redis, model, settings
        self._leases, self._activity = leases, leases.activity
        self._connection = self._app.connection(transport_options={"max_retries": 0})
        queue = Queue(queue_key(model).removeprefix(PREFIX))
        self._answers: dict[str, Callable[..., object]] = {
            "ping": lambda **_: {"ok": "pong"},
            "active": self._active,
            "stats": self._stats,
            "revoke": self._revoke,
            "enable_events": self._enable_events,
            "disable_events": self._disable_events,
            "registered": lambda **_: [TASK_NAME],
            "active_queues": lambda **_: [queue.as_dict(recurse=True)],
            "conf": lambda **_: settings.model_dump() | {"redis": redact(settings.redis)},
            # A job waits in Redis until it starts, and one that is revoked ends there at once.
            **dict.fromkeys(("reserved", "scheduled", "revoked"), lambda **_: []),
        }
        if settings.events:
            self._enable_events()

    def receive(self, raw: bytes) -> None:
        """One broadcast. Whatever is wrong with it, the worker goes on."""
        try:
            message = self._connection.default_channel.message_to_python(json.loads(raw))
            message.accept = {"application/json"}
            self.handle_message(message.decode())
        except Exception as error:
            logger.warning("could not answer a command of Celery's: %s", first_line(error))
            self._connection.collect()  # The next command connects afresh.

    def handle(self, method: str, arguments: dict[str, Any]) -> object:
        if method not in self._answers:
            return {"error": f"a tokenspool worker answers only {', '.join(self._answers)}"}
        return self._answers[method](**arguments)

    def reply(self, data: object, exchange: str, routing_key: str, ticket: str) -> None:
        """As kombu's, which would try for ever if Redis were full."""
        to = Exchange(exchange, type="direct", durable=False)
        producer = Producer(self._connection.default_channel, to, routing_key)
        producer.publish(data, headers={"ticket": ticket})

    def _active(self, **_: object) -> list[dict[str, object]]:
        epoch = time.time() - time.monotonic()
        return [
            {
                "id": quote(lease.id, safe=""),
                "name": TASK_NAME,
                "type": TASK_NAME,
                "args": [],
                "kwargs": {
                    "model": self._model,
                    "tenant": lease.tenant,
                    "priority": PRIORITY_NAMES[lease.priority],
                },
                "hostname": self.hostname,
                "time_start": epoch + lease.claimed,
                "acknowledged": True,
                "delivery_info": {},
                "worker_pid": os.getpid(),
            }
            for lease in [*self._leases.held.values()]
        ]

    def _stats(self, **_: object) -> dict[str, object]:
        presence, usage = self._leases.presence, resource.getrusage(resource.RUSAGE_SELF)
        return {
            "pid": os.getpid(),
            "uptime": round(self._activity.uptime),
            "total": {TASK_NAME: self._activity.started},
            "pool": {"implementation": "tokenspool", "max-concurrency": presence.get("max_jobs")},
            "prefetch_count": 0,
            "broker": {"transport": "redis", "hostname": redact(self._settings.redis)},
            "rusage": {"utime": usage.ru_utime, "stime": usage.ru_stime, "maxrss": usage.ru_maxrss},
            "tokenspool": presence,
        }

    def _revoke(self, task_id: str | list[str], **_: object) -> dict[str, str]:
        """Every worker hears it, and the first to reach Redis ends the job, whoever holds it."""
        ids = [task_id] if isinstance(task_id, str) else task_id
        for reply in ledger.execute(self._redis, [ledger.call("cancel", unquote(i)) for i in ids]):
            ledger.accepted(reply)
        return {"ok": f"cancelled those of the {len(ids)} jobs that had not ended"}

    def _enable_events(self, **_: object) -> dict[str, str]:
        self._leases.events = self._events
        return {"ok": "task events enabled"}

    def _disable_events(self, **_: object) -> dict[str, str]:
        self._leases.events = False
        return {"ok": "task events disabled"}
