"""What a worker has yet to tell the ledger: chunks to publish, and jobs to give back.

It goes in calls of at most `CALL_BYTES`, so that on a slow link neither a large chunk nor the
backlog of an outage holds up the renewal of leases. If a call fails, the outbox keeps what it was
to send, and the ledger takes everything a second time without harm.
"""

import itertools
from collections import deque
from typing import NamedTuple

from redis import Redis

from tokenspool.worker.delivery.connection import CALL_BYTES, ask

_ENTRY_BYTES = 32  # What an entry takes besides its id, its chunk and its tokens.


# A job's id and key, the chunk's number, the chunk, its token ids, whether it is the last, and the
# job's length. A named tuple would cost more to make and to pack, for every chunk.
Entry = tuple[str, str, int, bytes, bytes, bool, int]


class Return(NamedTuple):
    id: str
    key: str  # Empty for a job that was popped and never claimed.
    crashed: bool


class Outbox:
    def __init__(self, redis: Redis) -> None:
        self.entries: deque[Entry] = deque()
        self.returns: list[Return] = []
        self.behind = False  # Whether the last call could not take all the chunks.
        self._redis = redis
        self._batch: list[Entry] = []  # Taken from `entries` for a call that is not answered yet.
        # By key: a chunk that is too large for one call, and its job's later ones.
        self._large: dict[str, list[Entry]] = {}
        self._offset = 0  # How much of the first of those Redis has.

    @property
    def has_chunks(self) -> bool:
        return bool(self.entries or self._batch or self._large)

    def owners(self) -> set[tuple[str, str]]:
        """The id and key of each job that needs its lease until something here has been sent."""
        unsent = itertools.chain(self._batch, self.entries, *self._large.values())
        return {entry[:2] for entry in unsent} | {each[:2] for each in self.returns if each.key}

    def publish(self) -> list[str]:
        """Send one call's worth of chunks. Returns the keys of the jobs that are no longer ours."""
        self._batch = self._batch or self._take_batch()
        refused = ask(self._redis, "publish", chunks=self._batch) if self._batch else []
        self._batch, self.behind = [], bool(self.entries or self._large)
        return [key.decode() for key in refused]

    def _take_batch(self) -> list[Entry]:
        batch: list[Entry] = []
        entries, large = self.entries, self._large
        room = CALL_BYTES
        while entries:
            id, key, _, chunk, tokens, _, _ = entry = entries.popleft()
            if len(chunk) > CALL_BYTES or key in large:
                large.setdefault(key, []).append(entry)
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
        (id, key, seq, chunk, tokens, *ending), *later = next(iter(self._large.values()))
        size, end = len(chunk), self._offset + CALL_BYTES
        part = id, key, seq, chunk[self._offset : end], tokens if end >= size else b"", *ending
        received = ask(self._redis, "publish_part", part=part, offset=self._offset, size=size)
        if received is not False and received < size:
            self._offset = received
            return []
        self._offset = 0
        del self._large[key]
        self.behind = bool(self._large)
        if received is False:
            return [key]
        self.entries.extendleft(reversed(later))
        return []

    def hand_back(self) -> None:
        """It waits for `publish` to catch up, or the next owners would make those chunks again."""
        if self.returns and not self.entries:
            ask(self._redis, "hand_back", jobs=self.returns)
            self.returns = []

    def give_up_chunks(self) -> None:
        """Hand back the jobs whose chunks are still here, for other workers to make them again."""
        returned = {(each.id, each.key) for each in self.returns}
        self.returns += [Return(id, key, False) for id, key in self.owners() - returned]
        self.entries.clear()
        self._batch, self._large, self._offset = [], {}, 0
