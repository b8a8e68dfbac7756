"""How many jobs a worker takes from the queue, and which it gives to another. There is no I/O here.

A job that a worker holds and cannot run is out of every other worker's reach. So a worker takes
jobs only while it has both slots and pages for them, and only its share of a burst. Jobs of a
lower priority do not count against a new one, since the engine will preempt them for it.
"""

from collections import deque
from collections.abc import Iterable

from tokenspool.schemas.ledger.overview import WorkerOverview
from tokenspool.worker.delivery.connection import CALL_BYTES
from tokenspool.worker.handoff import BYTES_PER_TOKEN, LOW, NORMAL, Load, Profile

DEFERENCE = 0.01  # Seconds for which a worker that has more than its share lets others pop first.
PAUSE_AFTER_PASSING_ON = 1.0  # Or it would take the same jobs again.
ROOMY_KV_USE = 0.5


class Admission:
    def __init__(self) -> None:
        self.wake_at: float | None = None  # When a wait that time alone will end is over.
        self._due = 0  # Our share less the jobs that we held, after the last claim.
        self._paused_until = 0.0
        self._usual_bytes = 1.0  # Of the last jobs that were claimed.
        self._sent = 0
        # The last jobs that were sent to the engine, each as its priority and its size.
        self._unreported: deque[tuple[int, int]] = deque()

    def new_engine(self, load: Load) -> None:
        self._sent = load.started
        self._unreported.clear()

    def sent(self, payload_bytes: int, tokens: int, priority: int = NORMAL) -> None:
        """A job has gone to the engine, with the tokens that it had generated."""
        size = payload_bytes + BYTES_PER_TOKEN * tokens
        self._sent += 1
        self._unreported.append((priority, size))
        self._usual_bytes += (size - self._usual_bytes) / min(self._sent, 16)

    def free_bytes(self, load: Load, priority: int = LOW) -> int:
        """The free pages, as the size of jobs that would fill them. Only engines count tokens."""
        # A new engine has also started its test job, which did not come through here.
        while len(self._unreported) > max(self._sent - load.started, 0):
            self._unreported.popleft()
        unreported = sum(size for own, size in self._unreported if own >= priority)
        return BYTES_PER_TOKEN * (load.free_tokens + load.preemptible_tokens[priority]) - unreported

    def room(self, profile: Profile, load: Load, held: int, now: float, priority: int = LOW) -> int:
        """How many more jobs of a priority it could claim. `held` leaves out the lower ones."""
        if load.starved and load.starved_priority >= priority:
            return 0
        if self.free_bytes(load, priority) <= 0 or (priority == LOW and now < self._paused_until):
            return 0
        return max(profile.max_jobs - held, 0)

    def to_pop(self, room: int, load: Load, now: float) -> int:
        """A race for the queue would give a whole burst to whichever worker woke first."""
        if self.wake_at is not None and now < self.wake_at:
            return 0
        self.wake_at, self._due = None, max(self._due, 1)
        if load.waiting > 2 * room:
            return 0  # No new job would start any sooner, and many cost less to take than few.
        claimable_bytes = min(max(self.free_bytes(load), 0), CALL_BYTES)
        return min(room, self._due, 1 + int(claimable_bytes / self._usual_bytes))

    def claimed(self, share: int, held: int, now: float) -> None:
        self._due = share - held
        if self._due < 0:
            self.wake_at = now + DEFERENCE

    def pass_on(
        self, profile: Profile, load: Load, others: Iterable[WorkerOverview], now: float
    ) -> list[str]:
        """The lease ids of jobs that wait for pages here, and that another worker could run now.

        That happens when outputs outgrow the cache, which the size of a job cannot foretell.
        """
        free_slots = sum(
            other.max_jobs - other.running
            for other in others
            if other.ready
            and (other.fingerprint, other.dtype) == (profile.fingerprint, profile.dtype)
            and other.backend == profile.backend
            and other.context >= profile.context
            and other.kv_use < ROOMY_KV_USE
            and other.kv_tokens >= min(profile.kv_tokens, profile.context)
        )
        # Half at a time, since their outputs will grow there too.
        lease_ids = load.stalled[len(load.stalled) // 2 :][:free_slots]
        if lease_ids:
            self._paused_until = self.wake_at = now + PAUSE_AFTER_PASSING_ON
        return lease_ids
