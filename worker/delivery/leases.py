"""The jobs that a worker holds: claiming them, renewing their leases and giving them up.

A method that calls Redis may raise one of `CALL_ERRORS`, and may then be called again.
"""

import contextlib
import itertools
import os
import secrets
import socket
import struct
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from redis import Redis

from tokenspool.schemas import ledger
from tokenspool.schemas.errors import LedgerError
from tokenspool.schemas.formats import FIRST_FORMAT
from tokenspool.schemas.ledger.failures import CALL_ERRORS
from tokenspool.schemas.ledger.overview import OVERVIEW, WorkerOverview, read_overview
from tokenspool.worker.delivery.activity import Activity
from tokenspool.worker.delivery.connection import CALL_BYTES, ask
from tokenspool.worker.delivery.outbox import Outbox, Return
from tokenspool.worker.handoff import PRIORITIES, PRIORITY_NAMES, Assignment, EncodedChunk, Profile
from tokenspool.worker.metrics import Metrics
from tokenspool.worker.settings import WorkerSettings


@dataclass(slots=True)
class Lease:
    id: str
    seq: int  # Of the last chunk that the engine made.
    submitted: float  # On our monotonic clock.
    priority: int
    tenant: str | None
    claimed: float
    last_chunk: float = 0  # When the engine made it. 0 before the first under this lease.
    adapter: Sequence[str] = ()  # As in its chunks.


@dataclass(slots=True)
class Trial:
    """The terms on which a job that may have killed engines runs again. See poison_jobs.py."""

    size: int  # The most jobs that may be on trial, this one included. 0: no other job at all.
    tokens: float  # How many more will clear it.


class Claim(NamedTuple):
    assignment: Assignment
    takeover: bool
    trial: Trial | None


class Leases:
    def __init__(
        self, redis: Redis, outbox: Outbox, model: str, settings: WorkerSettings, metrics: Metrics
    ) -> None:
        self.name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(6)}"
        self.held: dict[str, Lease] = {}  # By lease id.
        self.held_at = [0 for _ in PRIORITIES]  # How many of those have each priority.
        self.share = 0  # Our part of the model's unfinished jobs, as of the last claim.
        # By lease id: claims whose job is too large for one call, with what has come so far.
        self.incomplete: dict[str, Claim] = {}
        self.activity = Activity(model, metrics)
        self.presence: dict[str, Any] = {}  # What we last said of ourselves.
        # The channel for Celery's events, if we want them. False turns them off for all workers.
        self.events: str | Literal[False] | None = None
        self._part_bytes, self._lease_ms = CALL_BYTES, round(settings.lease * 1000)
        self._redis, self._outbox, self._model = redis, outbox, model
        self._settings, self._metrics = settings, metrics
        self._lease_ids = (f"{self.name[-12:]}.{count}" for count in itertools.count())

    def claim(
        self,
        ids: list[str],
        profile: Profile,
        free_bytes: int,
        *,
        popped_from: int | None,
        preempting: bool,
    ) -> tuple[list[Claim], list[str]]:
        """Hold those of the jobs that still wait, until `free_bytes` is spent. Decline the rest.

        `popped_from` is the priority of their queue, and `preempting` whether we would have to
        preempt other jobs for them. Also returns the ids that the ledger offered to other workers.
        """
        seeds = struct.unpack(f"{len(ids)}Q", os.urandom(8 * len(ids)))
        jobs = [
            (id, next(self._lease_ids), str(seed >> 11))
            for id, seed in zip(ids, seeds, strict=True)
        ]
        worker = self._described(profile) | {"slots": profile.max_jobs}
        limits = {"bytes": min(free_bytes, CALL_BYTES), "part_bytes": CALL_BYTES}
        limits["lease"] = self._lease_ms
        queue = None if popped_from is None else PRIORITY_NAMES[popped_from]
        routing = {"name": self.name, "preempting": preempting, "popped_from": queue}
        try:
            answers, self.share = ask(
                self._redis, "claim", jobs=jobs, **limits, **worker, **routing
            )
        except CALL_ERRORS:
            # The claim may have been made. Handing back is right whether it was or not.
            self._outbox.returns += [Return(*job[:2], crashed=False) for job in reversed(jobs)]
            raise
        self.decline(ids[len(answers) :])
        claims, offered = [], []
        for (id, lease_id, _), answer in zip(jobs, answers, strict=False):
            if answer is True:
                offered.append(id)
            elif answer and b"incomplete" in answer:
                self.incomplete[lease_id] = self._hold(id, lease_id, answer)
                self._part_bytes = CALL_BYTES
            elif answer:
                claims.append(self._hold(id, lease_id, answer))
        return claims, offered

    def _hold(self, id: str, lease_id: str, answer: dict[bytes, Any]) -> Claim:
        tokens, first_chunk = answer[b"tokens"], answer.get(b"first_chunk")
        trial = None
        if answer[b"suspect"]:
            trial = Trial(answer.get(b"crowd", 0), answer[b"to_clear"])
        assignment = Assignment(
            lease_id=lease_id,
            payload=answer[b"payload"],
            seed=int(answer[b"seed"]),
            queued=answer[b"queued"] / 1000,
            elapsed=answer[b"elapsed"] / 1000,
            first_token=None if first_chunk is None else first_chunk / 1000,
            token_ids=list(struct.unpack(f"<{len(tokens) // 4}I", tokens)),
            # Only chunks can end a trial, so it must not hold them back.
            interval=0 if trial else answer.get(b"interval", 0) / 1000,
            submitted=answer.get(b"submitted", 0) / 1000,
            traceparent=answer[b"trace"].decode() if b"trace" in answer else None,
            usage=b"usage" in answer,
            priority=PRIORITY_NAMES.index(answer.get(b"priority", b"normal").decode()),
            format=answer.get(b"format", FIRST_FORMAT),
            length=answer.get(b"length", 0),
            tenant=answer[b"tenant"].decode() if b"tenant" in answer else None,
            adapters={name.decode(): own.decode() for name, own in answer.get(b"adapters", ())},
        )
        now, priority = time.monotonic(), assignment.priority
        submitted = now - assignment.queued - assignment.elapsed
        self.held[lease_id] = Lease(id, answer[b"seq"], submitted, priority, assignment.tenant, now)
        self.held_at[priority] += 1
        self.activity.claimed(assignment.queued, takeover=answer[b"takeover"])
        return Claim(assignment, answer[b"takeover"], trial)

    def read_on(self) -> list[Claim]:
        """Fetch the next part of an incomplete job. Returns its claim once it is whole."""
        lease_id, claim = next(iter(self.incomplete.items()))
        id, payload = self.held[lease_id].id, claim.assignment.payload
        size, began = self._part_bytes, time.monotonic()
        part = ask(self._redis, "read_part", id=id, owner=lease_id, offset=len(payload), size=size)
        # Redis copies the whole job for each part, so parts grow for as long as they come quickly.
        was_quick = time.monotonic() - began < self._settings.renewal_interval / 2
        self._part_bytes = 2 * size if was_quick else CALL_BYTES
        if part is False:  # It was cancelled, or another worker has it.
            self.drop(lease_id)
            return []
        self.incomplete[lease_id] = claim._replace(
            assignment=claim.assignment._replace(payload=payload + part)
        )
        return [self.incomplete.pop(lease_id)] if len(part) < size else []

    def isolate(self, lease_id: str) -> None:
        """Record that the job runs alone from now on, so that a death counts against it."""
        limit = self._settings.max_attempts
        ask(self._redis, "isolate", id=self.held[lease_id].id, owner=lease_id, strike_limit=limit)

    def add(self, chunks: Iterable[EncodedChunk]) -> None:
        """Number the chunks and put them in the outbox. A job's last one frees its slot."""
        endings: Counter[tuple[str, int, str]] = Counter()
        put, metrics, now = self._outbox.entries.append, self._metrics, time.monotonic()
        for chunk in chunks:
            lease_id, payload, ids, reason, prompt_tokens, length, generated, fault, adapter = chunk
            if (lease := self.held.get(lease_id)) is None:
                continue  # The engine made it before it heard that the job was dropped.
            lease.seq += 1
            tokens = struct.pack(f"<{len(ids)}I", *ids)
            ending = (reason, generated, *fault) if reason else False
            lease.adapter, first = adapter, adapter if lease.seq == 1 else ()
            seq = lease.seq
            put((lease.id, lease_id, seq, payload, tokens, ending, length, prompt_tokens, first))
            if lease.seq == 1 and not fault:
                metrics.first_token.observe(lease.priority, now - lease.submitted, 1)
            elif ids and lease.last_chunk:
                gap = (now - lease.last_chunk) / len(ids)
                metrics.between_tokens.observe(lease.priority, gap, len(ids))
            lease.last_chunk = now
            self.activity.tokens += len(ids)
            if reason:
                del self.held[lease_id]
                if lease.seq == 1 and not generated:  # Its prompt was all of its work.
                    self.activity.tokens += prompt_tokens
                self.held_at[lease.priority] -= 1
                endings[reason, lease.priority, fault[0] if fault else ""] += 1
                if fault:
                    self.activity.failed(lease.id, lease.tenant, fault[0])
        self.activity.ended(endings)

    def drop(self, lease_id: str) -> Lease | None:
        self.incomplete.pop(lease_id, None)
        if lease := self.held.pop(lease_id, None):
            self.held_at[lease.priority] -= 1
        return lease

    def hand_back(
        self, lease_ids: Iterable[str], *, crashed: bool = False, refusal: Sequence[str] = ()
    ) -> None:
        """Give up jobs, by way of the outbox. Only a crash can cost them an attempt."""
        for lease_id in reversed(list(lease_ids)):  # Each goes to the front of its queue.
            if lease := self.drop(lease_id):
                self._outbox.returns.append(Return(lease.id, lease_id, crashed, refusal))

    def decline(self, ids: list[str]) -> None:
        """Put jobs that were popped back at the front of their queue, by way of the outbox."""
        self._outbox.returns += [Return(id, "", False) for id in reversed(ids)]

    def announce_loading(self) -> None:
        # A full Redis cannot load our ledger, and the one in its dump may lack this function.
        with contextlib.suppress(LedgerError):
            ask(self._redis, "announce", **self._announcement({"loading": self.activity.uptime}))

    def _announcement(self, facts: dict[str, Any]) -> dict[str, Any]:
        counts = {"running": len(self.held), "finished": self.activity.finished}
        self.presence = {"name": self.name, "model": self._model, **counts, **facts}
        if (events := self.events) is False:
            self.events = None  # Said once, since another worker may be told to turn them on.
        return {"worker": self.presence, "lease": self._lease_ms, "events": events}

    def renew(
        self, profile: Profile, *, ready: bool, room: int, kv_use: float
    ) -> tuple[list[str], list[str]]:
        """Returns the ids of the leases that we have lost, and of jobs that need our weights."""
        held = {(lease.id, lease_id) for lease_id, lease in self.held.items()}
        facts = {**profile._asdict(), "weights": _weights(profile), **self.activity.recent()}
        facts |= {"ready": ready, "slots": len(self.held) + room, "kv_use": kv_use}
        refused, parked = ask(
            self._redis,
            "renew",
            **self._announcement(facts),
            retention=round(self._settings.retention * 1000),
            max_queued=self._settings.max_queued,
            jobs=[*held | self._outbox.leases()],
        )
        return [lease_id.decode() for lease_id in refused], [id.decode() for id in parked]

    def others(self) -> list[WorkerOverview]:
        """The model's other workers, if no job is queued that they will take anyway."""
        models = read_overview(ledger.accepted(*ledger.execute(self._redis, [OVERVIEW])))
        model = models.get(self._model)
        if model is None or model.resuming or any(model.queued.values()):
            return []
        return [worker for worker in model.workers if worker.name != self.name]

    def look_for_successor(self, profile: Profile) -> tuple[bool, list[str]]:
        """Whether another worker could take our jobs over, and the ids of the started jobs that
        need our weights and that no worker holds."""
        found, orphans = ask(self._redis, "drain", name=self.name, **self._described(profile))
        return bool(found), [id.decode() for id in orphans]

    def reap(self, *, leases_too: bool, only_leases: bool) -> None:
        """With `only_leases`, no job is ended because its caller or its weights seem to be gone."""
        scope = {"owners_too": leases_too, "only_leases": only_leases}
        reply = ask(self._redis, "reap", model=self._model, lease=self._lease_ms, **scope)
        if reply is not True:  # As the ledger in a full Redis's dump answers.
            self.activity.failed_in_redis(reply[b"unlogged"])

    def leave(self) -> None:
        ask(self._redis, "leave", name=self.name)

    def _described(self, profile: Profile) -> dict[str, Any]:
        """What the ledger goes by, to tell which started jobs this worker can go on with."""
        return {"model": self._model, "weights": _weights(profile), "context": profile.context}


def _weights(profile: Profile) -> str:
    """What must be the same for a job to go on with the same bits."""
    return f"{profile.fingerprint} in {profile.dtype}"
