"""The states of recurrent layers: which sequence has each, and which prefix it can serve again.

A running sequence has one state, which every step overwrites. So a prefix can be resumed only where
a copy was kept: a snapshot. One is made where a prompt ends, where it parts from an earlier prompt,
and at the last page edge that a sequence has passed. Snapshots live in the states that no sequence
needs, and the longest unused goes first.
"""

from collections import OrderedDict

import numpy as np

from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.step import StateMoves
from tokenspool.worker.kernels.paging import PAGE_TOKENS
from tokenspool.worker.kernels.ragged import Ints, first_of_each

# The state before any token. As a row's target, it means that nothing is saved.
ZEROS = 0


class StatePool:
    """An edge is a number of whole pages, as in `Sequence.hashes`."""

    def __init__(self, states: int) -> None:
        # In the order of reuse: states that serve no prefix, then the longest unused.
        self._free = OrderedDict.fromkeys(range(ZEROS + 1, states + 1))
        self._snapshot_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._own: dict[Sequence, int] = {}
        self._edges: dict[Sequence, set[int]] = {}  # Where each prompt is worth a snapshot.
        # For the step that is being scheduled: what new sequences start from, and drafts' states.
        self._sources: dict[Sequence, int] = {}
        self._drafts: dict[Sequence, list[int]] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def last_snapshot(self, sequence: Sequence, edges: list[int]) -> int:
        """The last of `edges` at which the sequence's state is known."""
        hashes = sequence.hashes(edges[-1])
        return next((edge for edge in reversed(edges) if hashes[edge] in self._snapshot_of), 0)

    def admit(self, sequence: Sequence, edge: int, parting: int) -> bool:
        """Give it a state, from the snapshot at `edge`. It shares a prefix up to `parting`."""
        source = self._snapshot_of.get(sequence.hashes(edge)[edge], ZEROS)
        if self.free - (source in self._free) < 1:
            return False
        self._free.pop(source, None)  # Nothing may write to it in this step.
        self._sources[sequence], self._own[sequence] = source, self._take()
        self._edges[sequence] = {parting, sequence.first_logit_row // PAGE_TOKENS}
        return True

    def release(self, sequence: Sequence) -> None:
        self._give_back(self._own.pop(sequence))
        del self._edges[sequence]

    def lend_for_draft(self, sequence: Sequence, tokens: int) -> int:
        """Each drafted token's state is saved, as any may be the last right one. Returns how many.

        A draft ends with its page, so that every page edge comes between two steps.
        """
        tokens = min(tokens, -len(sequence.tokens) % PAGE_TOKENS, self.free // 2)
        self._drafts[sequence] = [self._take() for _ in range(tokens)]
        return tokens

    def accept_draft(self, sequence: Sequence, tokens: int) -> None:
        if sequence in self._own:
            lent = self._drafts[sequence]
            self._own[sequence], lent[tokens - 1] = lent[tokens - 1], self._own[sequence]

    def begin_step(self) -> None:
        while self._drafts:
            for state in self._drafts.popitem()[1]:
                self._give_back(state)

    def plan(self, sequences: list[Sequence], positions: Ints, lengths: Ints) -> StateMoves:
        """Choose the states that a step reads and writes. Its snapshots serve from the next on."""
        sources = [self._sources.get(each, self._own[each]) for each in sequences]
        firsts, targets = first_of_each(lengths), np.zeros(lengths.sum(), np.int32)
        last_rows, snapshots = firsts + lengths - 1, dict[bytes, int]()
        for index in np.flatnonzero((positions % PAGE_TOKENS == 0) | (lengths > 1)).tolist():
            sequence, start, end = sequences[index], int(positions[index]), int(last_rows[index])
            if start % PAGE_TOKENS == 0 and sequence not in self._sources:
                self._leave_behind(sequence, start // PAGE_TOKENS, snapshots)
            for edge in self._edges[sequence]:
                row = firsts[index] + edge * PAGE_TOKENS - 1 - start
                if firsts[index] <= row < end and (new := self._new(sequence, edge, snapshots)):
                    targets[row] = snapshots[new] = self._take()
            if lent := self._drafts.get(sequence):
                targets[end + 1 - len(lent) : end + 1] = lent
                last_rows[index] -= len(lent)
        targets[last_rows] = [self._own[each] for each in sequences]

        for digest, state in snapshots.items():
            self._snapshot_of[digest], self._hash_of[state] = state, digest
        for state in {*snapshots.values(), *self._sources.values()} - {ZEROS}:
            self._give_back(state)
        self._sources.clear()
        return StateMoves(np.array(sources, np.int32), targets)

    def forget_prefixes(self) -> None:
        self._snapshot_of.clear()
        self._hash_of.clear()

    def _leave_behind(self, sequence: Sequence, edge: int, snapshots: dict[bytes, int]) -> None:
        """Keep the sequence's state at this page edge as a snapshot, and give it a new one."""
        # One long output must not push every other prefix out.
        if (edge - 1) * PAGE_TOKENS > len(sequence.request.prompt):
            earlier = self._snapshot_of.get(sequence.hashes(edge)[edge - 1])
            if earlier is not None and earlier in self._free:
                self._free.move_to_end(earlier, last=False)
        if new := self._new(sequence, edge, snapshots):
            snapshots[new], self._own[sequence] = self._own[sequence], self._take()

    def _new(self, sequence: Sequence, edge: int, snapshots: dict[bytes, int]) -> bytes | None:
        """The hash of this prefix, if it has no snapshot and there is room for one."""
        digest = sequence.hashes(edge)[edge]
        known = digest in self._snapshot_of or digest in snapshots
        return digest if self._free and not known else None

    def _take(self) -> int:
        state, _ = self._free.popitem(last=False)
        if state in self._hash_of:
            del self._snapshot_of[self._hash_of.pop(state)]
        return state

    def _give_back(self, state: int) -> None:
        self._free[state] = None
        self._free.move_to_end(state, last=state in self._hash_of)
