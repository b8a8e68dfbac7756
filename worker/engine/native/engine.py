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
from tokenspool.worker.engine.native.adapters.staging import Staging
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.image_supply import ImageSupply
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.handoff import LOW, Load

POLL_SECONDS = 0.005


class NativeEngine:
    capabilities = Capabilities("native")

    def __init__(
        self,
        core: EngineCore,
        images: ImageSupply | None = None,
        shelf: Shelf | None = None,
        staging: Staging | None = None,
    ) -> None:
        """With a `shelf` of adapters, it needs a `staging` too."""
        self.core, self._images, self._shelf, self._staging = core, images, shelf, staging
        self._staged = staging.waiting if staging else {}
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
        return self.core.idle and not self._preparing

    @property
    def _preparing(self) -> bool:
        """Whether any sequence waits for a thread beside the batch."""
        return bool(self._staged or self.core.scheduler.lacking_images)

    @property
    def starved(self) -> bool:
        return self.core.scheduler.starved and bool(self.core.scheduler.waiting)

    @property
    def waiting(self) -> int:
        return len(self.core.scheduler.waiting)

    def add(self, id: RequestId, request: Request) -> None:
        self._sequences[id] = sequence = Sequence(request)
        self._ids[sequence] = id
        if self._staging and request.adapter:
            self._staging.add(sequence)
        else:
            self.core.add(sequence)

    def abort(self, id: RequestId) -> None:
        sequence = self._sequences.pop(id)
        del self._ids[sequence]
        if sequence not in self._staged:
            self.core.finish(sequence)
        if self._staging:
            self._staging.release(sequence)

    def wait(self, orders: socket, seconds: float | None) -> None:
        if seconds != 0 and self.core.idle:
            select.select([orders], [], [], POLL_SECONDS if self._preparing else seconds)

    def step(self) -> list[RequestId]:
        for sequence, fault in self._staging.take_ready() if self._staging and self._staged else ():
            self.core.add(sequence)
            if fault:
                self.core.finish(sequence, fault)
        if self._images:
            self._images.poll()
        return [*filter(None, map(self._ids.get, self.core.step()))]

    def take(self, id: RequestId) -> Progress:
        each = self._sequences[id]
        tokens, scores = each.tokens[each.taken :], each.scores
        each.taken, each.scores = len(each.tokens), []
        return Progress(tokens, scores, each.prompt_scores, each.cached, each.finished, each.fault)

    def load(self) -> Load:
        core, scheduler, waiting = self.core, self.core.scheduler, self.core.scheduler.waiting
        wanted = sum(
            len(each.tokens) for each in (*waiting, *self._staged, *scheduler.lacking_images)
        )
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
