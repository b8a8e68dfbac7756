"""The Celery worker, which takes jobs from the queue while there is room for them.

Its one task passes the ids of one pop to the dispatcher and returns. Celery acknowledges at once,
because from the pop on it is the ledger that sees a job through.

A worker that is full of jobs still has room for those of a higher priority. A pop that is under way
cannot be changed, so each higher priority has a thread that waits on its own queue meanwhile.

This file subclasses parts of Celery and kombu that are not public, so both are pinned to a minor
version. `connection.py` gives kombu its connections.
"""

import contextlib
import json
import logging
import os
import threading
import time
from collections import deque
from queue import Empty
from typing import Any

from celery import Celery
from celery.app.trace import setup_worker_optimizations
from celery.worker import state
from celery.worker.consumer import Consumer
from kombu import Connection, Queue
from kombu.transport import redis as kombu_redis
from redis import ConnectionPool, Redis

from tokenspool.schemas.ledger.failures import CALL_ERRORS, is_outage
from tokenspool.schemas.ledger.keys import PREFIX, list_keys, queue_key
from tokenspool.worker.delivery.connection import RETRY_DELAY, ask, new_pool
from tokenspool.worker.delivery.inbox import Inbox, take_all
from tokenspool.worker.handoff import HIGH, LOW, NORMAL, PRIORITIES, PRIORITY_NAMES

logger = logging.getLogger(__name__)

_TASK = "tokenspool.take"
_FORM = (_TASK, "application/json", "[[],{},{}]")  # Of each message that queue.lua pushes.
_MAX_POP = 256  # Redis serves nobody else while it claims them.
_MAX_URGENT_POP = 8  # Few, so that a burst is spread over the workers.


class Intake:
    """Celery runs in a thread. It pops no more jobs than the dispatcher has allowed."""

    def __init__(self, redis: Redis, url: str, model: str, inbox: Inbox) -> None:
        self._redis, self.url, self._model, self.inbox = redis, url, model, inbox
        list_of = list_keys(model)
        # The priority of the jobs on each of Celery's lists, the most urgent list first.
        self.lists = {list_of["takeover"]: HIGH}
        for priority in reversed(PRIORITIES):
            self.lists[list_of[PRIORITY_NAMES[priority]]] = priority
        self._ids: list[deque[str]] = [deque() for _ in PRIORITIES]  # Popped, and not collected.
        self._urgent = {
            priority: _UrgentIntake(self, redis, list_of[PRIORITY_NAMES[priority]])
            for priority in (NORMAL, HIGH)
        }
        # Each of these counts is written by one thread only, so they need no lock.
        self._popped = self._collected = self._allowed = 0
        self._worker = _create_worker(self, queue_key(model).removeprefix(PREFIX))
        self._thread = threading.Thread(target=self._run, name="celery", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._worker.start()
        finally:
            self.inbox.fail()  # Unless we asked for it, this is a failure, whatever Celery says.

    @property
    def room(self) -> int:
        return self._allowed - self._popped

    def take(self, priority: int, ids: list[str]) -> None:
        self._popped += len(ids)
        self._ids[priority].extend(ids)

    def ids_in(self, messages: list[bytes]) -> list[str]:
        return [*filter(None, map(self._id_in, messages))]

    def _id_in(self, raw: bytes) -> str | None:
        """kombu would let one malformed message end the worker, and run Celery's own tasks."""
        try:
            message = json.loads(raw)
            form = message["headers"]["task"], message["content-type"], message["body"]
            id: str = message["headers"]["id"]
            if form == _FORM and id.encode():
                return id
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            pass
        self._set_aside(raw)
        return None

    def _set_aside(self, message: bytes) -> None:
        # Its bytes could be anything, a prompt included, so they stay out of the log.
        logger.warning("set aside %d bytes from the queue that were not a job", len(message))
        with contextlib.suppress(*CALL_ERRORS):
            ask(self._redis, "set_aside", model=self._model, message=message[:65536])

    def collect(self, priority: int) -> list[str]:
        """The ids of this priority's jobs that were popped since the last call."""
        ids = [*take_all(self._ids[priority])]
        self._collected += len(ids)
        return ids if priority == LOW else [*take_all(self._urgent[priority].ids), *ids]

    def allow(self, room: int) -> None:
        """Let this many more jobs be collected. A pop already under way may bring more."""
        before, self._allowed = self._allowed, self._collected + room
        if before <= self._popped < self._allowed:
            self._wake()

    def allow_urgent(self, priority: int, room: int) -> None:
        """As `allow`, for the jobs of one priority above the lowest."""
        self._urgent[priority].allow(room)

    def stop(self) -> None:
        self.allow(0)
        for each in self._urgent.values():
            each.stop()
        state.should_stop = 0
        self._wake()
        self._thread.join(timeout=0.5)

    def _wake(self) -> None:
        self._worker.hub.call_soon(lambda: None)


class _UrgentIntake:
    """Pops from the queue of one priority, once for each time that it is allowed to."""

    def __init__(self, intake: Intake, redis: Redis, queue: str) -> None:
        self.ids: deque[str] = deque()  # Popped, and not collected.
        self._intake, self._list = intake, queue
        self._connection = redis.connection_pool.make_connection()
        self._room, self._allowed = 0, threading.Event()
        threading.Thread(target=self._run, name="urgent", daemon=True).start()

    def allow(self, room: int) -> None:
        self._room = 0 if self.ids else room
        if self._room and not self._allowed.is_set():
            self._allowed.set()

    def stop(self) -> None:
        """A pop that is under way could take a job that we are about to hand back."""
        self._room = 0
        self._connection.disconnect()

    def _run(self) -> None:
        while self._allowed.wait():
            count = min(self._room, _MAX_URGENT_POP)
            messages = self._pop(count) if count else []
            if messages or not count:
                self._allowed.clear()
                self.ids += self._intake.ids_in(messages)
                self._intake.inbox.wake()  # The dispatcher answers by allowing the next pop.

    def _pop(self, count: int) -> list[bytes]:
        try:
            self._connection.send_command("BLMPOP", 1, 1, self._list, "RIGHT", "COUNT", count)
            popped = self._connection.read_response()
        except (*CALL_ERRORS, AttributeError, OSError, ValueError):
            # Redis is away, which the dispatcher reports, or `stop` has closed the connection.
            self._connection.disconnect()
            time.sleep(RETRY_DELAY)
            return []
        return list(popped[1]) if popped else []


class _Channel(kombu_redis.Channel):  # type: ignore[misc]
    ack_emulation = False  # The ledger redelivers, not kombu.
    do_restore = False
    global_keyprefix = PREFIX
    health_check_interval = 5  # Seconds until an unanswered pop is taken for a dead connection.
    _in_poll: Any  # The connection, while a pop is under way.

    @property
    def _intake(self) -> Intake:
        intake: Intake = self.connection.client.transport_options["intake"]
        return intake

    def _get_pool(self, asynchronous: bool = False) -> ConnectionPool:
        pool = new_pool(self._intake.url)
        # kombu wraps this class, to hear of disconnections.
        self.connection_class = pool.connection_class
        pool.connection_class = self._connparams(asynchronous)["connection_class"]
        return pool

    def _brpop_start(self) -> None:
        """As kombu's, but for as many messages as there is room for, which may be none.

        A prefetch count would also leave the reply to a pop unread, and its jobs with nobody.
        """
        if (count := min(self._intake.room, _MAX_POP)) > 0:
            lists = self._intake.lists
            self._in_poll, self._brpop_sent_at = self.client.connection, time.monotonic()
            self._in_poll.send_command(
                "BLMPOP", self.brpop_timeout, len(lists), *lists, "RIGHT", "COUNT", count
            )

    def _brpop_read(self) -> None:
        try:
            popped = self.client.connection.read_response()
        finally:
            self._in_poll = None
        if not popped:
            raise Empty
        priority, ids = self._intake.lists[popped[0].decode()], self._intake.ids_in(popped[1])
        if not self.active_queues:  # Celery is stopping or reconnecting, and takes no task now.
            self._intake.take(priority, ids)
        elif ids:
            # Celery spends more on a task than the ledger and the engine spend on a short job.
            message = {
                "body": json.dumps([[priority, ids], {}, {}]),
                "content-type": "application/json",
                "content-encoding": "utf-8",
                "headers": {"task": _TASK, "id": ids[0], "argsrepr": "()"},
                "properties": {"delivery_tag": ids[0], "delivery_info": {}},
            }
            self.connection._deliver(message, *self.active_queues)
        self._intake.inbox.wake()

    def close(self) -> None:
        # kombu would wait out the pop, and could take a job that we are about to hand back.
        if self._in_poll:
            with contextlib.suppress(Empty, *CALL_ERRORS):
                if self._in_poll.can_read():
                    self._brpop_read()
            self._in_poll = None
        super().close()


class _Transport(kombu_redis.Transport):  # type: ignore[misc]
    Channel = _Channel


class _Consumer(Consumer):  # type: ignore[misc]
    """Reconnects at a steady pace, where Celery backs off to 30 s."""

    def ensure_connected(self, conn: Connection) -> Connection:
        if self.restart_count > 0:
            time.sleep(RETRY_DELAY)  # Five restarts in a second are an error to Celery.
        while True:
            try:
                return conn.ensure_connection(max_retries=0, reraise_as_library_errors=False)
            except CALL_ERRORS:
                state.maybe_shutdown()
                time.sleep(RETRY_DELAY)


def _create_worker(intake: Intake, queue: str) -> Any:
    # They belong to some other application, and would win over our configuration.
    for variable in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[variable]

    # The dispatcher reports an outage once, where Celery would log a traceback for each try.
    logging.getLogger(Consumer.__module__).addFilter(
        lambda record: not (record.exc_info and is_outage(record.exc_info[1]))
    )

    app = Celery("tokenspool", fixups=[])
    app.conf.update(
        broker_url="redis://unused",  # The channel knows the real one, which so stays out of logs.
        broker_transport=_Transport,
        broker_transport_options={"intake": intake, "health_check_interval": 5},
        broker_channel_error_retry=True,  # A primary that became a replica refuses to pop.
        task_queues=[Queue(queue, no_declare=True)],  # Declaring writes, and fails at maxmemory.
        task_default_queue=queue,
        task_ignore_result=True,
        accept_content=["json"],
        worker_prefetch_multiplier=0,
        worker_enable_prefetch_count_reduction=False,
        worker_cancel_long_running_tasks_on_connection_loss=True,
        worker_disable_rate_limits=True,
        worker_enable_remote_control=False,
    )

    def take(priority: int, ids: list[str]) -> None:
        intake.take(priority, ids)

    app.task(take, name=_TASK, shared=False)
    setup_worker_optimizations(app)
    return app.WorkController(
        pool="solo",
        concurrency=1,
        consumer_cls=_Consumer,
        without_gossip=True,
        without_heartbeat=True,
        without_mingle=True,
    )
