"""Our own engine behind the interface: it knows each of the core's sequences by a request's id."""

import select
from collections import abc
from socket import socket

from tokenspool.worker.engine.interface import (
    Adapter,
    Capabilities,
    NoSuchAdapter,
    Progress,
    Request,
    RequestId,
)
from tokenspool.worker.engine.native.adapters.shelf import Shelf
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.staging import Staging
from tokenspool.worker.handoff import LOW, Load

STAGING_POLL_SECONDS = 0.005


class NativeEngine:
    capabilities = Capabilities("native")

    def __init__(
        self, core: EngineCore, staging: Staging | None = None, shelf: Shelf | None = None
    ) -> None:
        self.core, self._staging, self._shelf = core, staging or Staging(None, None), shelf
        self._sequences: dict[RequestId, Sequence] = {}
        self._ids: dict[Sequence, RequestId] = {}

    @property
    def adapters(self) -> abc.Sequence[str] | None:
        return self._shelf.names if self._shelf else None

    def find_adapter(self, name: str, fingerprint: str | None) -> Adapter:
        if not self._shelf:
            raise NoSuchAdapter(name, fingerprint)
        return self._shelf.find(name, fingerprint)

    @property
    def idle(self) -> bool:
        return self.core.idle and not self._staging.waiting

    @property
    def starved(self) -> bool:
        return self.core.scheduler.starved and bool(self.core.scheduler.waiting)

    @property
    def waiting(self) -> int:
        return len(self.core.scheduler.waiting)

    def add(self, id: RequestId, request: Request) -> None:
        self._sequences[id] = sequence = Sequence(request)
        self._ids[sequence] = id
        if request.adapter or request.images:
            self._staging.add(sequence)
        else:
            self.core.add(sequence)

    def abort(self, id: RequestId) -> None:
        sequence = self._sequences.pop(id)
        del self._ids[sequence]
        if sequence not in self._staging.waiting:
            self.core.finish(sequence)
        self._staging.release(sequence)

    def wait(self, orders: socket, seconds: float | None) -> None:
        if seconds != 0 and self.core.idle:
            select.select(
                [orders], [], [], STAGING_POLL_SECONDS if self._staging.waiting else seconds
            )

    def step(self) -> list[RequestId]:
        for sequence, fault in self._staging.take_ready() if self._staging.waiting else ():
            self.core.add(sequence)
            if fault:
                self.core.finish(sequence, fault)
        return [*filter(None, map(self._ids.get, self.core.step()))]

    def take(self, id: RequestId) -> Progress:
        each = self._sequences[id]
        tokens, scores = each.tokens[each.taken :], each.scores
        each.taken, each.scores = len(each.tokens), []
        return Progress(tokens, scores, each.prompt_scores, each.cached, each.finished, each.fault)

    def load(self) -> Load:
        core, scheduler, waiting = self.core, self.core.scheduler, self.core.scheduler.waiting
        wanted = sum(len(each.tokens) for each in (*waiting, *self._staging.waiting))
        return Load(
            kv_use=1 - scheduler.pool.free / scheduler.pool.size,
            starved=self.starved,
            free_tokens=scheduler.pool.room_for_prompts() - wanted,
            waiting=len(waiting),
            stalled=[self._ids[each][0] for each in waiting] if scheduler.stalled else [],
            started=0,
            prompt_tokens=core.prompt_tokens,
            generated_tokens=core.generated_tokens,
            drafted_tokens=core.drafted_tokens,
            accepted_tokens=core.accepted_tokens,
            cache_queried_tokens=scheduler.cache_queried_tokens,
            cached_tokens=scheduler.cached_tokens,
            preemptions=scheduler.preemptions,
            preemptible_tokens=scheduler.policy.preemptible_tokens(),
            starved_priority=next((each.priority for each in waiting), LOW),
        )
