"""A server behind the engine's interface: which requests are on it, and what an outage does.

The first few requests, by priority and then by age, are on the server, and the others wait here.
Everything runs in one thread, on an event loop that turns only within `wait`.
"""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Container, Coroutine, Sequence
from contextlib import suppress
from operator import attrgetter
from socket import socket
from typing import Any

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.engine.interface import (
    Adapter,
    Fault,
    Interruption,
    NoSuchAdapter,
    Progress,
    Request,
    RequestId,
)
from tokenspool.worker.engine.remote.link import RETRY_SECONDS, Checked, Link
from tokenspool.worker.engine.remote.sequence import RemoteSequence
from tokenspool.worker.engine.remote.server import Outage, Refused, ServerFailed, ServerFull
from tokenspool.worker.engine.remote.slots import Slots
from tokenspool.worker.engine.waiting import Waiting
from tokenspool.worker.handoff import Load
from tokenspool.worker.resources import background_threads, usable_cores

log = logging.getLogger(__name__)

# Seconds between questions about the server's health and load. vLLM takes 13 ms over /metrics.
POLL_SECONDS, SEARCHING_POLL_SECONDS, CALM_POLL_SECONDS = 1, 0.2, 3
BUSY_ROUNDS = 5
LONGEST_PAUSE = 4  # Seconds before jobs are tried again, in outages with no job ending between.
PLENTY = 2**40  # Tokens. A server's memory shows only in how many requests it runs.
# Our job field for each of vLLM's parameters that has another name. llama.cpp names none.
FIELDS = {"logprobs": "top_logprobs", "prompt_logprobs": "prompt_top_logprobs"}

_priority = attrgetter("priority")


class RemoteEngine:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, link: Link, checked: Checked, max_jobs: int | None
    ) -> None:
        self._loop, self._link, self._max_jobs = loop, link, max_jobs
        self._adopt(checked)
        self._sequences: dict[RequestId, RemoteSequence] = {}
        self._running: dict[RemoteSequence, asyncio.Task[None]] = {}  # Oldest first.
        self._waiting: Waiting[RemoteSequence] = Waiting()
        self._news: dict[RequestId, None] = {}
        self._heard: set[RemoteSequence] = set()  # Since the last report of the server's load.
        self._counts: Counter[str] = Counter()  # For metrics, by their names in a `Load`.
        self._kv_use, self._pause = 0.0, RETRY_SECONDS
        self._recovery: asyncio.Task[None] | None = None  # There is one during an outage.
        self._threads = background_threads(max(usable_cores() // 2, 1), "masks")
        self._error: BaseException | None = None
        self._watchers = [self._spawn(self._watch_health()), self._spawn(self._watch_load())]

    def _adopt(self, checked: Checked) -> None:
        self._description, self.capabilities = checked.description, checked.capabilities
        known = min(filter(None, (checked.description.slots, self._max_jobs)), default=None)
        self._slots = Slots(known, checked.tells_load)

    @property
    def adapters(self) -> Sequence[str]:
        return sorted(self._link.server.adapters)

    def find_adapter(self, name: str, fingerprint: str | None) -> Adapter:
        if name not in self._link.server.adapters:  # It may have been loaded just now.
            with suppress(Outage, SetupError):  # That is for `_watch_health` to judge.
                asyncio.run_coroutine_threadsafe(self._link.describe(), self._loop).result()
        if not (found := self._link.server.adapters.get(name)) or fingerprint not in (None, found):
            raise NoSuchAdapter(name, fingerprint)
        return Adapter(name, found)

    @property
    def idle(self) -> bool:
        return not (self._sequences or self._news)

    @property
    def starved(self) -> bool:
        return bool(self._recovery) or len(self._running) >= self._slots.count

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, id: RequestId, request: Request) -> None:
        self._sequences[id] = sequence = RemoteSequence(id, request, self._threads, self._on_token)
        if self._recovery:
            sequence.interruption = Interruption.UNAVAILABLE
        if sequence.finished or sequence.interruption:
            self._news[id] = None
        else:
            self._waiting.append(sequence)

    def abort(self, id: RequestId) -> None:
        sequence = self._sequences.pop(id)
        self._news.pop(id, None)
        if task := self._running.pop(sequence, None):
            task.cancel()  # That closes its connection, and both servers then stop generating.
            self._slots.ended()
        elif not (sequence.finished or sequence.interruption):
            self._waiting.remove(sequence)

    def wait(self, orders: socket, seconds: float | None) -> None:
        loop = self._loop
        self._schedule()
        loop.add_reader(orders, loop.stop)
        timer = None if seconds is None else loop.call_later(seconds, loop.stop)
        if self._news:
            loop.stop()  # It still takes one turn.
        loop.run_forever()
        loop.remove_reader(orders)
        if timer:
            timer.cancel()
        if self._error:
            raise self._error

    def step(self) -> list[RequestId]:
        news, self._news = self._news, {}
        return [*news]

    def take(self, id: RequestId) -> Progress:
        return self._sequences[id].take()

    def load(self) -> Load:
        return Load(
            kv_use=self._kv_use if self._running else 0.0,
            starved=False,
            free_tokens=PLENTY,
            waiting=len(self._waiting),
            stalled=[each.id[0] for each in self._waiting] if self.starved else [],
            started=0,
            prompt_tokens=self._counts["prompt_tokens"],
            generated_tokens=self._counts["generated_tokens"],
            cache_queried_tokens=self._counts["cache_queried_tokens"],
            cached_tokens=self._counts["cached_tokens"],
            preemptions=self._counts["preemptions"],
            max_jobs=self._slots.count,
            outage=bool(self._recovery),
        )

    # Requests

    def _schedule(self) -> None:
        running, slots = self._running, self._slots
        while len(running) > slots.count:
            self._preempt(self._least_urgent())
        while first := self._waiting.first:
            if len(running) == slots.count:
                # Neither server gives a running request's slot to a waiting one, so we do that.
                if (victim := self._least_urgent()).priority >= first.priority:
                    break
                self._preempt(victim)
            self._waiting.remove(first)
            first.heard_at = time.monotonic()
            running[first] = self._spawn(self._run(first))
        slots.sent(len(running))

    def _least_urgent(self) -> RemoteSequence:
        return min(reversed(self._running), key=_priority)

    def _preempt(self, sequence: RemoteSequence) -> None:
        """It keeps its tokens, and later goes on from them as after a takeover."""
        self._running.pop(sequence).cancel()
        self._waiting.appendleft(sequence)
        self._counts["preemptions"] += 1

    async def _run(self, sequence: RemoteSequence) -> None:
        try:
            while not sequence.finished:
                await self._try(sequence)
        except Outage as outage:
            self._give_up(outage, {*self._running} if isinstance(outage, ServerFailed) else ())
            return
        del self._running[sequence]
        self._count(sequence)
        self._slots.ended()
        self._pause = RETRY_SECONDS
        self._report(sequence)

    async def _try(self, sequence: RemoteSequence) -> None:
        try:
            await sequence.run(self._link.server)
        except Refused as refusal:
            await self._blame_job(sequence, refusal)
        except ServerFull:
            if len(self._running) == 1:
                raise
            # It keeps its place for a moment, since llama.cpp turns all of them away together.
            self._slots.refused(len(self._running), time.monotonic())
            await asyncio.sleep(RETRY_SECONDS)

    async def _blame_job(self, sequence: RemoteSequence, refusal: Refused) -> None:
        """Fail the refused job, unless the server has changed or refuses a test request too."""
        try:
            description = (await self._link.check(tokenizer=False)).description
        except SetupError as error:
            raise Outage(str(error)) from None
        if description != self._description:
            raise Outage("has changed")
        field = FIELDS.get(refusal.parameter or "", refusal.parameter)
        message = self.capabilities.refusal(field, f"{refusal!s:.400}")
        sequence.finished, sequence.fault = True, Fault("unsupported", message)

    def _on_token(self, sequence: RemoteSequence) -> None:
        self._counts["generated_tokens"] += 1
        self._heard.add(sequence)
        if sequence.request.watched or len(sequence.output) == 1:
            self._report(sequence)

    def _count(self, sequence: RemoteSequence) -> None:
        prompt = len(sequence.request.prompt)
        cached = min(sequence.cached or 0, prompt)
        self._counts.update(prompt_tokens=prompt - cached, cached_tokens=cached)
        self._counts["cache_queried_tokens"] += 0 if sequence.cached is None else prompt

    def _report(self, sequence: RemoteSequence) -> None:
        self._news[sequence.id] = None
        self._loop.stop()

    # The server

    async def _watch_health(self) -> None:
        """A server that gets work done is well, so it is then asked only rarely what it serves."""
        for round in itertools.count():
            work = self._counts.total()
            await asyncio.sleep(POLL_SECONDS)
            now, timeout = time.monotonic(), self._link.timeout
            if overdue := [each for each in self._running if now - each.heard_at > timeout]:
                outage = Outage(f"has left a request without a token for {timeout:g} s")
                self._give_up(outage, blamed=overdue)
            if self._recovery or (self._counts.total() > work and round % BUSY_ROUNDS):
                continue
            try:
                if await self._link.describe() != self._description:
                    self._give_up(Outage("has changed"))
            except SetupError as error:
                self._give_up(Outage(str(error)))
            except Outage as outage:
                if self._counts.total() == work:
                    self._give_up(outage)

    async def _watch_load(self) -> None:
        asked_at = 0.0
        while True:
            await asyncio.sleep(SEARCHING_POLL_SECONDS)
            slots, waited = self._slots, time.monotonic() - asked_at
            pause = POLL_SECONDS if slots.pressed or slots.crowded else CALM_POLL_SECONDS
            if not (self._running or self._heard) or (waited < pause and not slots.searching):
                continue
            with suppress(Outage, Refused, TimeoutError):  # That is for `_watch_health` to judge.
                load = await asyncio.wait_for(self._link.server.load(), self._link.timeout)
                running = len(self._running)
                if slots.observe(load, running, len(self._heard), time.monotonic()):
                    self._heard.clear()
                self._kv_use = load.kv_use if load else min(running / slots.count, 1)
                self._loop.stop()
            asked_at = time.monotonic()

    def _give_up(self, outage: Outage, blamed: Container[RemoteSequence] = ()) -> None:
        """All jobs go back to the queue, for other workers or for when the server is well again.

        `blamed` are the requests that may have caused it.
        """
        if self._recovery:
            return
        unfinished = [*self._running, *self._waiting]
        jobs = len({each.id[0] for each in unfinished})
        log.warning("%s %s; handing back %d jobs", self._link, outage, jobs)
        for sequence in unfinished:
            if task := self._running.pop(sequence, None):
                task.cancel()
            else:
                self._waiting.remove(sequence)
            crashed = sequence in blamed
            sequence.interruption = Interruption.CRASHED if crashed else Interruption.UNAVAILABLE
            self._news[sequence.id] = None
        self._recovery = self._spawn(self._recover())
        self._loop.stop()

    async def _recover(self) -> None:
        await asyncio.sleep(self._pause)
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        checked, before = await self._link.reconnect(), self._description
        if checked.description._replace(slots=before.slots) != before:
            raise SetupError(f"{self._link} now has other weights or another context")
        if checked.description.slots != before.slots:
            self._adopt(checked)
        self.capabilities, self._recovery = checked.capabilities, None
        log.info("%s is back", self._link)
        self._loop.stop()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[None]) -> None:
        """An error that no task expects ends the engine process, and the worker starts another."""
        if not task.cancelled() and (error := task.exception()):
            self._error = error
            self._loop.stop()
