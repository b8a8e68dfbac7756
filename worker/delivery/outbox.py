"""What a worker has yet to tell the ledger: chunks to publish, and jobs to give back.

It goes in calls of at most `CALL_BYTES`, so that on a slow link neither a large chunk nor the
backlog of an outage holds up the renewal of leases. If a call fails, the outbox keeps what it was
to send, and the ledger takes everything a second time without harm.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from redis import Redis

from tokenspool.worker.delivery.connection import CALL_BYTES, ask

_ENTRY_BYTES = 32  # What an entry takes besides its id, its chunk and its tokens.


# A job's id and lease id, the chunk's number, the chunk, its token ids, its ending, the job's
# length and its prompt's, and with the first chunk any adapter. The ending is false but for a last
# chunk, which has its finish reason, its count of tokens and any fault. A named tuple would cost
# more to make and to pack.
Entry = tuple[str, str, int, bytes, bytes, bool | tuple[object, ...], int, int, Sequence[str]]


class Return(NamedTuple):
    id: str
    lease_id: str  # Empty for a job that was popped and never claimed.
    crashed: bool
    refusal: Sequence[str] = ()  # As in `Returned`.


class Outbox:
    def __init__(self, redis: Redis) -> None:
        self.entries: deque[Entry] = deque()
        self.returns: list[Return] = []
        self.behind = False  # Whether the last call could not take all the chunks.
        self._redis = redis
        self._batch: list[Entry] = []  # Taken from `entries` for a call that is not answered yet.
        # By lease id: a chunk that is too large for one call, and its job's later ones.
        self._large: dict[str, list[Entry]] = {}
        self._offset = 0  # How much of the first of those Redis has.

    @property
    def has_chunks(self) -> bool:
        return bool(self.entries or self._batch or self._large)

    def leases(self) -> set[tuple[str, str]]:
        """The job id and lease id of each lease that is needed until something here is sent."""
        unsent = itertools.chain(self._batch, self.entries, *self._large.values())
        returned = {each[:2] for each in self.returns if each.lease_id}
        return {entry[:2] for entry in unsent} | returned

    def publish(self) -> list[str]:
        """Send one call's worth of chunks. Returns the ids of the leases that we have lost."""
        self._batch = self._batch or self._take_batch()
        refused = ask(self._redis, "publish", chunks=self._batch) if self._batch else []
        self._batch, self.behind = [], bool(self.entries or self._large)
        return [lease_id.decode() for lease_id in refused]

    def _take_batch(self) -> list[Entry]:
        batch: list[Entry] = []
        entries, large = self.entries, self._large
        room = CALL_BYTES
        while entries:
            id, lease_id, _, chunk, tokens, _, _, _, _ = entry = entries.popleft()
            if len(chunk) > CALL_BYTES or lease_id in large:
                large.setdefault(lease_id, []).append(entry)
                continue
            room -= _ENTRY_BYTES + len(id) + len(chunk) + len(tokens)
            if room < 0 and batch:
                entries.appendleft(entry)
                break
            batch.append(entry)
        return batch

    def publish_part(self) -> list[str]:
        """Send the next part of a large chunk. It follows `publish`, and answers as that does."""
        if not self._large:
            return []
        (id, lease_id, seq, chunk, tokens, *ending), *later = next(iter(self._large.values()))
        size, end = len(chunk), self._offset + CALL_BYTES
        part = id, lease_id, seq, chunk[self._offset : end], tokens if end >= size else b"", *ending
        received = ask(self._redis, "publish_part", part=part, offset=self._offset, size=size)
        if received is not False and received < size:
            self._offset = received
            return []
        self._offset = 0
        del self._large[lease_id]
        self.behind = bool(self._large)
        if received is False:
            return [lease_id]
        self.entries.extendleft(reversed(later))
        return []

    def hand_back(self, patient: bool = True) -> None:
        """It waits for `publish` to catch up, or the next workers would make those chunks again.

        Unless `patient`, a job that every listed worker has refused fails at once.
        """
        if self.returns and not self.entries:
            ask(self._redis, "hand_back", jobs=self.returns, patient=patient)
            self.returns = []

    def give_up_chunks(self) -> None:
        """Hand back the jobs whose chunks are still here, for other workers to make them again."""
        returned = {(each.id, each.lease_id) for each in self.returns}
        self.returns += [Return(id, lease_id, False) for id, lease_id in self.leases() - returned]
        self.entries.clear()
        self._batch, self._large, self._offset = [], {}, 0
