"""The jobs that a worker owns, and what it has yet to tell the ledger about them.

A method that calls Redis may raise one of `OUTAGES`. It then keeps what it was to send, and the
ledger takes everything a second time without harm.
"""

import itertools
import os
import secrets
import socket
import struct
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from redis import Redis

from tokenspool.schemas import ledger
from tokenspool.schemas.overview import OVERVIEW, WorkerOverview, read_overview
from tokenspool.worker.delivery.connection import OUTAGES, ask
from tokenspool.worker.delivery.metrics import Metrics
from tokenspool.worker.handoff import Assignment, EncodedChunk, Profile
from tokenspool.worker.settings import WorkerSettings

LEASE = 5.0  # Seconds, as in ledger.lua.


@dataclass(slots=True)
class Lease:
    id: str
    seq: int  # Of the last chunk that the engine made.
    submitted: float  # On our monotonic clock.


class Claim(NamedTuple):
    assignment: Assignment
    takeover: bool
    suspect: bool  # It has lost two owners, and must run alone.


class Leases:
    def __init__(
        self, redis: Redis, model: str, settings: WorkerSettings, metrics: Metrics
    ) -> None:
        self.name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(6)}"
        self.held: dict[str, Lease] = {}  # By key, which the ledger knows as the job's owner.
        self.share = 0  # Our part of the model's unfinished jobs, as of the last claim.
        self._redis, self._model, self._settings, self._metrics = redis, model, settings, metrics
        self._keys = (f"{self.name[-12:]}.{count}" for count in itertools.count())
        self._chunks: list[tuple[str, str, int, bytes, bytes, bool]] = []
        self._returns: list[tuple[str, str, bool]] = []

    def claim(self, ids: list[str], profile: Profile, free_bytes: int) -> list[Claim]:
        """Own those of the jobs that still wait, until `free_bytes` is spent. Decline the rest."""
        seeds = struct.unpack(f"{len(ids)}Q", os.urandom(8 * len(ids)))
        jobs = [
            (id, next(self._keys), str(seed >> 11)) for id, seed in zip(ids, seeds, strict=True)
        ]
        worker = {"model": self._model, "weights": _weights(profile), "slots": profile.max_jobs}
        try:
            answers, self.share = ask(self._redis, "claim", jobs=jobs, bytes=free_bytes, **worker)
        except OUTAGES:
            # The claim may have been made. Handing back is right whether it was or not.
            self._returns += [(id, key, False) for id, key, _ in jobs]
            raise
        self.decline(ids[len(answers) :])
        pairs = zip(jobs, answers, strict=False)
        return [self._hold(id, key, answer) for (id, key, _), answer in pairs if answer]

    def _hold(self, id: str, key: str, answer: dict[bytes, Any]) -> Claim:
        tokens, first_chunk = answer[b"tokens"], answer.get(b"first_chunk")
        assignment = Assignment(
            key=key,
            payload=answer[b"payload"],
            seed=int(answer[b"seed"]),
            queued=answer[b"queued"] / 1000,
            elapsed=answer[b"elapsed"] / 1000,
            first_token=None if first_chunk is None else first_chunk / 1000,
            token_ids=list(struct.unpack(f"<{len(tokens) // 4}I", tokens)),
            interval=answer.get(b"interval", 0) / 1000,
            submitted=answer.get(b"submitted", 0) / 1000,
        )
        submitted = time.monotonic() - assignment.queued - assignment.elapsed
        self.held[key] = Lease(id, answer[b"seq"], submitted)
        return Claim(assignment, takeover=answer[b"takeover"], suspect=answer[b"suspect"])

    def isolate(self, key: str) -> None:
        """Record that the job runs alone from now on, so that a death counts against it."""
        limit = self._settings.max_attempts
        ask(self._redis, "isolate", id=self.held[key].id, owner=key, strike_limit=limit)

    def add(self, chunks: Iterable[EncodedChunk]) -> None:
        """Number the chunks for the next `send`. A job's last one ends its lease."""
        finished: Counter[str] = Counter()
        for chunk in chunks:
            if (lease := self.held.get(chunk.key)) is None:
                continue  # The engine made it before it heard that the job was dropped.
            lease.seq += 1
            tokens = struct.pack(f"<{len(chunk.token_ids)}I", *chunk.token_ids)
            last = chunk.finish_reason is not None
            self._chunks.append((lease.id, chunk.key, lease.seq, chunk.payload, tokens, last))
            if lease.seq == 1 and chunk.finish_reason != "error":
                self._metrics.first_token.observe(time.monotonic() - lease.submitted)
            if chunk.finish_reason:
                del self.held[chunk.key]
                finished[chunk.finish_reason] += 1
        for reason, count in finished.items():
            self._metrics.finished.labels(reason).inc(count)

    def hand_back(self, keys: Iterable[str], *, crashed: bool = False) -> None:
        """Give up jobs at the next `send`. Only a crash can cost them an attempt."""
        self._returns += [(self.held.pop(key).id, key, crashed) for key in list(keys)]

    def decline(self, ids: Iterable[str]) -> None:
        """At the next `send`, put jobs that were popped back at the front of their queue."""
        self._returns += [(id, "", False) for id in reversed(list(ids))]

    def send(self) -> list[str]:
        """Publish, then hand back. Returns the keys of the jobs that are no longer ours."""
        refused: list[bytes] = []
        if self._chunks:
            refused = ask(self._redis, "publish", chunks=self._chunks)
            self._chunks = []
        if self._returns:
            ask(self._redis, "hand_back", jobs=self._returns)
            self._returns = []
        return [key.decode() for key in refused]

    def renew(
        self, profile: Profile, *, ready: bool, room: int, kv_use: float
    ) -> tuple[list[str], list[str]]:
        """Returns the keys that are no longer ours, and the ids of jobs that need our weights."""
        refused, offered = ask(
            self._redis,
            "renew",
            worker={
                **profile._asdict(),
                "name": self.name,
                "model": self._model,
                "weights": _weights(profile),
                "ready": ready,
                "running": len(self.held),
                "slots": len(self.held) + room,
                "kv_use": kv_use,
            },
            retention=round(self._settings.retention * 1000),
            max_queued=self._settings.max_queued,
            jobs=[(lease.id, key) for key, lease in self.held.items()],
        )
        return [key.decode() for key in refused], [id.decode() for id in offered]

    def others(self) -> list[WorkerOverview]:
        """The model's other workers, if no job is queued that they will take anyway."""
        models = read_overview(ledger.accepted(*ledger.execute(self._redis, [OVERVIEW])))
        model = models.get(self._model)
        if model is None or model.resuming or any(model.queued.values()):
            return []
        return [worker for worker in model.workers if worker.name != self.name]

    def reap(self, *, owners_too: bool) -> None:
        ask(self._redis, "reap", model=self._model, owners_too=owners_too)

    def leave(self) -> None:
        ask(self._redis, "leave", name=self.name)


def _weights(profile: Profile) -> str:
    """What must be the same for a job to go on with the same bits."""
    return f"{profile.fingerprint} in {profile.dtype}"
