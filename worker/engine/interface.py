"""All that the text layer knows of an engine: token ids go in, and token ids and scores come out.

`native/` is our own engine. `remote/` has a vLLM or a llama.cpp server compute the tokens.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from socket import socket
from typing import NamedTuple, Protocol, Self

from tokenspool.schemas.errors import InvalidJob
from tokenspool.worker.handoff import NORMAL, Load
from tokenspool.worker.tokens import Mask, without

# A job's lease id, and which of its requests this is. Only one with candidates has several.
RequestId = tuple[str, int]

# The logprob of a token that the model rules out, since logprobs are always finite.
IMPOSSIBLE = -9999.0


class Constraint(Protocol):
    """Says which tokens may come next."""

    allowed: Mask

    @property
    def complete(self) -> bool:
        """Whether the output fits the constraint, and nothing but EOS could follow."""

    def advance_all(self, constraints: list[Self], tokens: list[int]) -> list[str | None]:
        """Give each its sampled token. Return, for each, why its output cannot go on, if it cannot.

        A step's constraints come together, so that their masks can be computed in parallel.
        One that comes alone is computed by the calling thread, which may be any.
        """

    def copy(self) -> Self:
        """Return a copy that can advance through a draft, and leave this one as it is."""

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
    repeatable: bool = True  # False if nobody will learn the seed, so that any noise will do.

    @property
    def penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class Adapter(NamedTuple):
    """One version of a LoRA adapter."""

    name: str
    fingerprint: str
    files: "AdapterFiles | None" = None  # They are kept for as long as anything refers to them.


class AdapterFiles(Protocol):
    folder: Path
    size: int


class NoSuchAdapter(InvalidJob):
    """This worker lacks the adapter, or the job's version of it. Another may have that."""

    def __init__(self, name: str, fingerprint: str | None, cause: str | None = None) -> None:
        if cause:
            super().__init__(f"the adapter {name!r} cannot be read: {cause}")
        elif fingerprint is None:
            super().__init__(f'"adapter": no worker of this model has one named {name!r}')
        else:
            began = f"the job began with version {fingerprint} of the adapter {name!r}"
            super().__init__(f"{began}, which no worker has", "model_changed")


class Image(NamedTuple):
    """An image file that has been found sound."""

    data: bytes
    digest: bytes
    placeholder: str  # The text that stands for it in a prompt.
    grid: tuple[int, int] | None = None  # With M-RoPE, how many of its tokens lie down and across.
    whole: bool = False  # Its tokens all see each other, so one step must take them together.
    positions: Sequence[int] = ()  # Of the prompt's tokens that its embeddings replace.


class Vision(Protocol):
    marker: str  # What the chat template writes for an image.
    token: str  # A placeholder has it once for each token that an embedding replaces.

    def read(self, data: bytes) -> Image:
        """Any thread may call this. A ValueError has a message that goes on from "the image"."""


class Request(NamedTuple):
    """What to do with one list of tokens."""

    prompt: list[int]
    max_tokens: int
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    constraint: Constraint | None = None  # It has seen `resumed`.
    resumed: Sequence[int] = ()  # Tokens that earlier workers generated. They count as output.
    priority: int = NORMAL
    cache_salt: str = ""  # It shares prefixes and drafts only with requests that have the same.
    adapter: Adapter | None = None
    images: Sequence[Image] = ()
    watched: bool = False  # Report it after every token, so that its reader can end it there.
    streamed: bool = True  # Otherwise nobody waits for each token, so they may come in bunches.

    top: int | None = None  # Score each generated token, with this many alternatives.
    score_as_sampled: bool = False  # Under the distribution that it was sampled from.

    score_from: int | None = None  # Score the prompt's tokens from this position, 1 or later.
    prompt_top: int = 0
    # With max_tokens 0: `prompt` is a prefix that candidates share, and these are scored after it.
    last_tokens: tuple[int, ...] = ()

    # These cost a server further requests, so it reports them only if they are asked for.
    ranks: bool = False
    prompt_ranks: bool = False
    count_cached: bool = False

    @property
    def scope(self) -> str:
        """Requests share what is cached only if this is equal. No salt starts with a newline."""
        return (
            f"\n{self.adapter.fingerprint}\n{self.cache_salt}" if self.adapter else self.cache_salt
        )

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.max_tokens

    @property
    def scores_owed(self) -> int:
        """How many scores it asks for: of the prompt's tokens, and of `last_tokens`."""
        return len(self.prompt) - (self.score_from or len(self.prompt)) + len(self.last_tokens)

    def narrowed(self, allowed: Mask, generated: int) -> Mask:
        """A constraint's mask after this many tokens, less the stop ids that are not yet due."""
        if generated < self.min_tokens and (longer := without(allowed, self.stop_ids)).any():
            return longer
        return allowed  # If only stop ids are left, the output is complete, and may end early.


class Score(NamedTuple):
    logprob: float
    rank: int  # It may be 0, unless the request asked for ranks.
    top: list[tuple[int, float]]


class Fault(NamedTuple):
    """Why a job fails, as its last chunk says."""

    code: str
    message: str


class Interruption(Enum):
    """Why an engine has given a request up unfinished. Its job goes back to the queue."""

    UNAVAILABLE = auto()  # The server is down, slow or full.
    CRASHED = auto()  # The server failed or hung while it had this request, which may be the cause.


class Progress(NamedTuple):
    """What has become of a request. Its tokens and their scores are those since the last `take`."""

    tokens: list[int]
    scores: list[Score]
    prompt_scores: list[Score]  # All so far: from `score_from` on, then those of `last_tokens`.
    cached: int | None  # How many prompt tokens came from a prefix cache, once that is known.
    finished: bool
    fault: Fault | None = None
    interruption: Interruption | None = None


class Capabilities(NamedTuple):
    """What an engine cannot do. A job that asks for such a thing fails with `unsupported`."""

    name: str
    # By job field, by a value of `include`, or as "images": why no job may ask for it.
    lacks: Mapping[str, str] = {}
    max_biases: int | None = None  # The most entries of `logit_bias`.

    def refusal(self, field: str | None, reason: str) -> str:
        what = f'"{field}"' if field else "this job"
        return f"{what} is not supported by the {self.name} engine: {reason}"


class Engine(Protocol):
    capabilities: Capabilities

    @property
    def adapters(self) -> Sequence[str] | None:
        """Their names, which may change at any time. None if it will never have any."""

    def find_adapter(self, name: str, fingerprint: str | None) -> Adapter:
        """The given version, or else the latest. Raises InvalidJob, such as `NoSuchAdapter`.

        This may take a while, so it is called from another thread than all the rest.
        """

    @property
    def idle(self) -> bool:
        """Whether it has neither a request to run nor news to report."""

    @property
    def starved(self) -> bool:
        """Whether it is short of room. This is cheap to ask, and a change calls for a `load`."""

    @property
    def waiting(self) -> int:
        """How many requests there has been no room for yet."""

    def add(self, id: RequestId, request: Request) -> None: ...

    def abort(self, id: RequestId) -> None:
        """Forget a request, and stop it if it still runs. Every request ends with this call."""

    def wait(self, orders: socket, seconds: float | None) -> None:
        """Sleep until `step` has something to do, `orders` is readable, or the time is up."""

    def step(self) -> list[RequestId]:
        """Return the requests that have ended, have their first token, or are watched.

        The others gain tokens in silence, which costs the host next to nothing for each.
        """

    def take(self, id: RequestId) -> Progress: ...

    def load(self) -> Load:
        """How busy it is with its requests. The text layer adds the jobs it has yet to plan."""
