"""What the engine is asked to do with one list of tokens, and what it reports about a token."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol, Self

from tokenspool.worker.kernels.ragged import Ints


class Constraint(Protocol):
    """Says which tokens may come next."""

    allowed: Ints  # A bit for each token id, as `slots.mask_words` describes.

    def advance_all(self, constraints: list[Self], tokens: list[int]) -> list[str | None]:
        """Give each its drawn token. Return, for each, why its output cannot go on, if it cannot.

        A step's constraints come together, so that their masks can be computed in parallel.
        One that comes alone is computed by the calling thread, which may be any.
        """

    def copy(self) -> Self:
        """One that can advance through a draft, and leave this one as it is."""

    def skip(self, tokens: list[int]) -> None:
        """Take tokens that a copy has advanced through. `advance_all` must follow."""


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = {}
    seed: int = 0

    @property
    def penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    constraint: Constraint | None = None
    watched: bool = False  # Report it after every token, so that its reader can end it there.

    top: int | None = None  # Score each generated token, with this many alternatives.
    score_as_sampled: bool = False  # Under the distribution that it was drawn from.

    score_from: int | None = None  # Score the prompt's tokens from this position, 1 or later.
    prompt_top: int = 0
    endings: tuple[int, ...] = ()  # With max_tokens 0: score each of these as the next token.

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.max_tokens

    @property
    def scores_owed(self) -> int:
        """Of the prompt and the endings."""
        return len(self.prompt) - (self.score_from or len(self.prompt)) + len(self.endings)


class Score(NamedTuple):
    logprob: float
    rank: int
    top: list[tuple[int, float]]
