"""What we ask of an inference server, and how it can let us down."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import NamedTuple, Protocol

from tokenspool.worker.engine.interface import IMPOSSIBLE, Capabilities, Sampling, Score
from tokenspool.worker.handoff import NORMAL

NO_IMAGES = "it is sent only token ids; use --engine native"


class Outage(Exception):
    """The server is down or slow. The message says what it did, and never quotes a job."""


class Unreachable(Outage):
    """Nothing listens at its address."""


class ServerFailed(Outage):
    """It took a request, and then broke off, failed or answered nonsense."""


class ServerFull(Outage):
    """It has no room for this request beside its others."""


class ServerLoading(Outage):
    """It answers, and says that it is not ready."""


class Misdirected(Outage):
    """It does not know our key or the route. Waiting will not help, unless somebody mends that."""


class Refused(Exception):
    """It calls the request invalid. The message is the server's, and may quote the job."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class Expected(NamedTuple):
    """What the server should be running, by the files of `--model`."""

    names: tuple[str, ...]  # `--model` and `--name`.
    pieces: list[bytes]  # What each token id spells. It is empty for an id that no token has.
    words: dict[int, str]  # The tokens that are letters or digits, in any script, less any space.
    hidden_size: int | None
    sample: tuple[str, list[int]]  # A text, and its tokens.


class Description(NamedTuple):
    """What a server says of itself."""

    identity: str  # All that it tells about its weights, for the fingerprint.
    context: int
    slots: int | None  # How many requests it runs at once, if it tells.


class ServerLoad(NamedTuple):
    waiting: int  # Requests that it has accepted and is not running, whoever sent them.
    kv_use: float
    steps: float | None  # A count that grows with each of its steps, if it has one.


class Completion(NamedTuple):
    """One HTTP request for tokens."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    # Only with `max_tokens` 1: the tokens that may be sampled, or those that may not.
    allowed: Sequence[int] = ()
    banned: Sequence[int] = ()
    top: int | None = None  # As in a `Request`.
    ranks: bool = False
    bunch: int = 1  # How many tokens it may gather before it sends them.
    priority: int = NORMAL
    cache_salt: str = ""
    adapter: str | None = None  # Its name on the server.


class Output(NamedTuple):
    """A part of the answer to a completion. One with no tokens only shows that work goes on."""

    tokens: Sequence[int] = ()
    scores: Sequence[Score] = ()  # One for each token, if the completion has a `top`.
    cached: int | None = None


class Scoring(NamedTuple):
    """How to score tokens that are given, and not sampled."""

    top: int
    ranks: bool
    priority: int
    cache_salt: str = ""
    adapter: str | None = None

    def one_token(self, prompt: list[int]) -> Completion:
        return Completion(
            prompt, 1, priority=self.priority, cache_salt=self.cache_salt, adapter=self.adapter
        )


class Server(Protocol):
    """Each call may raise an `Outage`, or `Refused`."""

    max_allowed: int  # The longest `allowed` that a completion may have.
    penalises_prompt: bool  # Whether its presence and frequency penalties count the prompt too.

    @property
    def adapters(self) -> Mapping[str, str]:
        """Their fingerprints by name, as of the last `describe`."""

    async def describe(self) -> Description:
        """Raises SetupError if it has another model."""

    async def capabilities(self) -> Capabilities:
        """Some are found by having it generate."""

    async def load(self) -> ServerLoad | None:
        """How busy the server is, or None if it does not tell."""

    async def tokenize(self, text: str) -> list[int]: ...

    async def detokenize(self, tokens: list[int]) -> str: ...

    def complete(self, completion: Completion) -> AsyncGenerator[Output, None]:
        """Gives at least one token, and may end before `max_tokens`. Closing it aborts it."""

    async def score_next(self, prompt: list[int], tokens: list[int], how: Scoring) -> list[Score]:
        """Score each of `tokens` as the one that follows `prompt`."""

    def score_prompt(
        self, prompt: list[int], start: int, how: Scoring
    ) -> AsyncGenerator[list[Score], None]:
        """Score each token of `prompt` from the position `start` on, in one part or several."""


class Distribution:
    """What a server has told of one position: the likeliest tokens, and perhaps some others."""

    def __init__(self, logprobs: Mapping[int, float], likeliest: int) -> None:
        """`logprobs` is known to hold at least the `likeliest` best tokens."""
        self._logprobs = logprobs
        self._best = sorted(logprobs.items(), key=lambda pair: (-pair[1], pair[0]))[:likeliest]

    def score(self, token: int, top: int, ranks: bool) -> Score | None:
        """The token's score, or None if the server did not list enough tokens to tell."""
        if (logprob := self._logprobs.get(token)) is None:
            return None
        likelier = sum(other > logprob for _, other in self._best) if ranks else 0
        if ranks and likelier == len(self._best):
            return None
        alternatives = [pair for pair in self._best[:top] if pair[1] > IMPOSSIBLE]
        return Score(max(logprob, IMPOSSIBLE), likelier + 1 if ranks else 0, alternatives)
