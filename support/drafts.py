"""Speculation that does not depend on the clock, and proposals as good or bad as a test wants."""

import random

from tokenspool.worker.engine.native.speculation.cost import RecentCost, StepCost
from tokenspool.worker.engine.native.speculation.proposer import Proposal
from tokenspool.worker.engine.native.speculation.speculator import Speculator


class FixedCost(RecentCost):
    def __init__(self, least, free_rows):
        super().__init__(StepCost(least, free_rows))

    def observe(self, rows, logit_rows, seconds):
        pass


# Steps so slow that no time spent on drafts counts, and with rows to spare.
CHEAP_ROWS = FixedCost(least=1e6, free_rows=1e6)


class Informed:
    """Knows what each sequence will say, and proposes that with the chance `right`."""

    def __init__(self, outputs, right, vocabulary):
        """`outputs` maps a request's prompt and seed to all its tokens."""
        self._outputs, self._right, self._vocabulary = outputs, right, vocabulary
        self._random = random.Random(0)

    def propose(self, sequence, draft, allows):
        tokens, position = self._outputs[key_of(sequence.request)], len(sequence.tokens + draft)
        token = tokens[position] if position < len(tokens) else 0
        if self._random.random() >= self._right:
            token = (token + self._random.randrange(1, 9)) % self._vocabulary
        return Proposal(token, 1.0) if allows(token) else None

    def forget(self, sequence):
        pass


def key_of(request):
    return *request.prompt, request.sampling.seed


def informed(outputs, right, vocabulary, depth=5):
    return Speculator(CHEAP_ROWS, depth, Informed(outputs, right, vocabulary))
