"""Proposing a sequence's next draft token, with the chance that it is right.

Chances are measured, not assumed. Each proposal is compared with the token that then comes, whether
or not a step spent a row on it, so bad proposals stop being drafted and good ones start again.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.speculation.ngrams import (
    Match,
    RecentOutputs,
    as_prefix,
    as_string,
    match_in_context,
)

LONGEST_SEARCH = 2**15  # Tokens of a sequence's own context.
MOST_TO_LEARN = 64  # Of the tokens that a sequence generated while speculation was off.
MEMORY = 64  # A hit rate is of about this many of the latest proposals of its kind.


class Proposal(NamedTuple):
    token: int
    chance: float


class Kind(NamedTuple):
    """Proposals of one kind share a hit rate, since they are right about equally often."""

    length: int
    votes: int
    seconded: bool  # The other source gave the same token.
    sampled: bool


@dataclass(slots=True)
class HitRate:
    value: float = 0.4
    proposals: int = 1

    def add(self, hit: bool) -> None:
        self.proposals = min(self.proposals + 1, MEMORY)
        self.value += (hit - self.value) / self.proposals


@dataclass(slots=True)
class History:
    length: int  # Of the sequence, when it was last seen.
    context: str  # Its last tokens at that time.
    salt: str
    # Proposals yet to be judged: the draft before each, its token, and the rate that it counts in.
    open_proposals: list[tuple[list[int], int, HitRate]] = field(default_factory=list)


class Proposer:
    def __init__(self) -> None:
        self._outputs = RecentOutputs()
        self._rates: dict[Kind, HitRate] = defaultdict(HitRate)
        self._histories: dict[Sequence, History] = {}

    def propose(
        self, sequence: Sequence, draft: list[int], allows: Callable[[int], bool]
    ) -> Proposal | None:
        """The likeliest token to come after the sequence's own tokens and then `draft`."""
        history = self._catch_up(sequence)
        context = history.context + as_string(draft)
        found = match_in_context(context), self._outputs.match(context, history.salt)
        matches: list[Match] = [each for each in found if each and allows(each.token)]
        seconded = len(matches) == 2 and matches[0].token == matches[1].token
        sampled, proposals = sequence.request.sampling.temperature > 0, []
        for token, length, votes in matches:
            rate = self._rates[Kind(length, votes, seconded, sampled)]
            history.open_proposals.append(([*draft], token, rate))
            proposals.append(Proposal(token, rate.value))
        return max(proposals, key=lambda each: each.chance, default=None)

    def forget(self, sequence: Sequence) -> None:
        if sequence in self._histories:
            self._catch_up(sequence)
            del self._histories[sequence]

    def _catch_up(self, sequence: Sequence) -> History:
        """Learn from the tokens that the sequence has gained."""
        tokens = sequence.tokens
        if not (history := self._histories.get(sequence)):
            prompt = sequence.request.prompt
            salt = as_prefix(sequence.request.scope)
            history = History(len(prompt), as_string(prompt[-LONGEST_SEARCH:]), salt)
            self._histories[sequence] = history
        if gained := tokens[history.length :]:
            for draft, token, rate in history.open_proposals:
                if len(gained) > len(draft) and gained[: len(draft)] == draft:
                    rate.add(gained[len(draft)] == token)
            context = (history.context + as_string(gained))[-LONGEST_SEARCH:]
            self._outputs.add(context, len(context) - min(len(gained), MOST_TO_LEARN), history.salt)
            history = self._histories[sequence] = History(len(tokens), context, history.salt)
        return history
