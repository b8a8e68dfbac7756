"""How many draft tokens of each sequence the next step should check.

A sample depends only on the logits, the seed and the position, and a row's logits do not depend on
the batch. So a draft's rows sample just what later steps would have, up to its first wrong token.
Nothing that is decided here can change an output, only how soon it comes.
"""

from functools import partial

import numpy as np

from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.speculation.cost import RecentCost, StepCost
from tokenspool.worker.engine.native.speculation.proposer import Proposal, Proposer
from tokenspool.worker.engine.native.step import DRAFT_ROWS
from tokenspool.worker.engine.native.step_builder import Draft
from tokenspool.worker.kernels.ragged import Ints
from tokenspool.worker.tokens import allows

# `StepCost` leaves out attention, which in a long context is most of what a row costs.
LEAST_CHANCE = 0.2
# In steps: what drafting may lose in each one, and the most that it can save up for a bad patch.
ALLOWANCE, MOST_CREDIT = 0.01, 4


class Speculator:
    """Drafting runs on credit. It earns the time that it saves, and pays for the time it takes.

    With none left it waits for its allowance, so the worst proposals slow the engine by that much.
    """

    def __init__(self, recent: RecentCost, depth: int, proposer: Proposer | None = None) -> None:
        """`depth` is the longest draft."""
        self.proposer = proposer or Proposer()
        self.recent, self._depth = recent, depth
        self._credit = recent.cost.least  # Seconds.

    @property
    def _cost(self) -> StepCost:
        return self.recent.cost

    def can_gain(self, sequences: int) -> bool:
        """Whether drafts may pay off for this many sequences. Each call adds a step's allowance."""
        if sequences >= self._cost.free_rows:
            return False
        least = self._cost.least
        self._credit = min(self._credit + ALLOWANCE * least, MOST_CREDIT * least)
        return self._credit > 0

    def draft(self, room: dict[Sequence, int], most_rows: int) -> dict[Sequence, Draft]:
        """Drafts for the next step. `room` has its sequences, each with its longest draft."""
        drafts, rows, tokens = {}, len(room), float(len(room))  # The step's, as far as expected.
        most_rows = min(most_rows, rows + DRAFT_ROWS)
        for sequence, most in room.items():
            draft, chance = DraftBuilder(sequence), 1.0
            while len(draft.tokens) < min(most, self._depth) and rows < most_rows:
                if not (proposal := draft.propose(self.proposer)):
                    break
                chance *= proposal.chance
                # A row must bring tokens at least as fast as the step would without it.
                worth_a_row = max(self._cost.row * tokens / self._cost.of(rows), LEAST_CHANCE)
                if chance < worth_a_row or not draft.extend(proposal.token):
                    break
                rows, tokens = rows + 1, tokens + chance
            if draft.tokens:
                drafts[sequence] = Draft(draft.tokens, draft.masks)
        return drafts

    def charge(self, seconds: float) -> None:
        """Pay for the time that the device had to wait for drafts."""
        self._credit -= seconds

    def settle(self, sequences: int, drafted: int, accepted: int) -> None:
        """Earn what a step with drafts saved: the time of plain steps, less its own."""
        plain = self._cost.of(sequences) * (sequences + accepted) / sequences
        self._credit += plain - self._cost.of(sequences + drafted)


class DraftBuilder:
    """A draft in the making. A constraint follows it in a copy, which can be thrown away."""

    def __init__(self, sequence: Sequence) -> None:
        self.tokens: list[int] = []
        self.masks: list[Ints] = []
        self._sequence, self._constraint = sequence, sequence.request.constraint

    def propose(self, proposer: Proposer) -> Proposal | None:
        if not self._constraint:
            return proposer.propose(self._sequence, self.tokens, lambda token: True)
        allowed = self._constraint.allowed
        if (forced := _only_token(allowed)) is not None:
            return Proposal(forced, 1.0)
        return proposer.propose(self._sequence, self.tokens, partial(allows, allowed))

    def extend(self, token: int) -> bool:
        """Append a token. Returns False, and does not, if no token could follow it."""
        sequence = self._sequence
        if token in sequence.stop_ids:
            return False
        if constraint := self._constraint:
            if not self.tokens:
                constraint = self._constraint = constraint.copy()
            if any(constraint.advance_all([constraint], [token])):
                return False
            generated = sequence.generated + len(self.tokens) + 1
            self.masks.append(sequence.request.narrowed(constraint.allowed, generated))
        self.tokens.append(token)
        return True


def _only_token(mask: Ints) -> int | None:
    if np.count_nonzero(mask) != 1:
        return None
    [word] = mask.nonzero()[0].tolist()
    bits = int(mask[word]) % 2**32
    return 32 * word + bits.bit_length() - 1 if bits.bit_count() == 1 else None
