"""A request in progress, and the part of it that one step runs."""

import hashlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tokenspool.worker.engine.request import Request, Score
from tokenspool.worker.kernels.paging import PAGE_TOKENS


class Fault(NamedTuple):
    code: str
    message: str


class Sequence:
    """There are no phases: a sequence is a list of tokens, of which the first few are computed."""

    __slots__ = (
        "__weakref__",
        "_hashes",
        "alone_until",
        "computed",
        "fault",
        "finished",
        "in_flight",
        "lender",
        "pages",
        "prompt_scores",
        "request",
        "scores",
        "shared",
        "tokens",
        "unscored",
    )

    def __init__(self, request: Request, generated: Iterable[int] = ()) -> None:
        self.request = request
        self.tokens = [*request.prompt, *generated]
        self.in_flight = 0  # Tokens that the device is drawing, and the host has not yet seen.
        self.computed = 0  # Tokens whose K and V are in `pages`.
        self.unscored = request.score_from  # The first position still to be scored, if any.
        self.alone_until = 0  # After a failed step, it runs alone up to here.

        self.pages = array("i")
        self.shared = 0  # How many of `pages` have been offered to the prefix cache.
        self.lender: int | None = None  # A page to copy onto its last computed one, before it runs.
        self._hashes = [b""]

        self.scores: list[Score] = []  # Of generated tokens. Their reader takes them away.
        self.prompt_scores: list[Score] = []  # From `score_from` on, then one per ending.
        self.finished = False
        self.fault: Fault | None = None

    @property
    def length(self) -> int:
        return len(self.tokens) + self.in_flight

    @property
    def generated(self) -> int:
        return self.length - len(self.request.prompt)

    @property
    def runnable(self) -> int:
        """How many tokens a step could take now."""
        request = self.request
        # A constraint must see each token before it can mask the next.
        if self.in_flight and (request.constraint or self.generated == request.max_tokens):
            return 0
        return self.length - self.computed

    @property
    def first_logit_row(self) -> int:
        """The first position whose logits are needed. Row i scores or draws token i + 1."""
        return self.length - 1 if self.unscored is None else self.unscored - 1

    def hash_of(self, index: int) -> bytes:
        """Of all the tokens up to the end of page `index`; for -1, of none.

        It is cryptographic, because a collision would give one job another's context.
        """
        for full in range(len(self._hashes) - 1, index + 1):
            page = array("i", self.tokens[full * PAGE_TOKENS : (full + 1) * PAGE_TOKENS])
            self._hashes.append(hashlib.sha256(self._hashes[-1] + page.tobytes()).digest())
        return self._hashes[index + 1]


@dataclass(frozen=True, slots=True)
class Span:
    """Positions [start, end) of a sequence, as run by one step."""

    sequence: Sequence
    start: int
    end: int
    scored: range  # The positions whose logits score the prompt's next token.
    closes: bool  # It reaches the last token, whose logits draw the next or score the endings.

    @staticmethod
    def next_of(sequence: Sequence, tokens: int) -> "Span":
        start, end = sequence.computed, sequence.computed + tokens
        scored = range(sequence.first_logit_row, min(end, sequence.length - 1))
        return Span(sequence, start, end, scored, end == sequence.length)

    @property
    def draws(self) -> bool:
        return self.closes and self.sequence.request.max_tokens > 0

    @property
    def logit_rows(self) -> int:
        return len(self.scored) + self.closes


def shared_length(first: list[int], second: list[int]) -> int:
    """The length of their common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
