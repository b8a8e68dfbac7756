"""What passes between delivery and the engine. Every field is plain enough for msgpack."""

from collections.abc import Mapping, Sequence
from socket import socket
from typing import NamedTuple, Protocol

from tokenspool.schemas.formats import FORMAT

# A guess at a job that is not tokenized yet. An id takes three bytes of msgpack, and a token of
# English text about four.
BYTES_PER_TOKEN = 3

LOW, NORMAL, HIGH = PRIORITIES = range(3)
PRIORITY_NAMES = ("low", "normal", "high")


class Assignment(NamedTuple):
    """A claimed job, with whatever earlier workers have published of it."""

    lease_id: str  # A job that is lost and claimed again has a new one.
    payload: bytes  # The job as it was submitted, not yet validated.
    seed: int  # Drawn at the first claim, and used if the job names none.
    queued: float  # Seconds from submission to the first claim.
    elapsed: float  # Seconds from the first claim to this one.
    first_token: float | None  # Seconds from submission to the first chunk; None if there is none.
    token_ids: list[int]  # The tokens that the published chunks cover.
    interval: float = 0  # Seconds between its chunks, if it wants fewer than a reader would.
    submitted: float = 0  # When, in seconds since 1970 on Redis's clock. The same on any worker.
    traceparent: str | None = None  # The W3C trace context in which it was submitted.
    usage: bool = False  # A stored record of format 1 may ask for "usage" beside its `include`.
    priority: int = NORMAL
    format: int = FORMAT
    length: int = 0  # The most tokens that its first worker would have let it hold; 0 if unknown.
    tenant: str | None = None
    # By name, the fingerprints of adapters that it must keep to: its own, or those of its PIN.
    adapters: Mapping[str, str] = {}


class EncodedChunk(NamedTuple):
    """A job's next chunk, ready to publish."""

    lease_id: str
    payload: bytes  # The chunk, as msgpack.
    token_ids: list[int]  # The tokens that it covers, whether or not the job asked for them.
    finish_reason: str | None  # Set on the last chunk only.
    prompt_tokens: int = 0  # For usage, and for a trace that a later worker has to complete.
    length: int = 0  # The most tokens that the job may come to hold, with its prompt.
    completion_tokens: int = 0  # On the last chunk, as it reports them.
    fault: Sequence[str] = ()  # The code and the message, if the job fails.
    adapter: Sequence[str] = ()  # Its name and fingerprint, if the job has one.


class Returned(NamedTuple):
    """A job that the engine cannot go on with: its server is out, or it lacks the job's adapter."""

    lease_id: str
    crashed: bool  # The server failed while it had this job, which may be the cause.
    refusal: Sequence[
        str
    ] = ()  # The code and message to fail it with, if no other worker can run it.


class Profile(NamedTuple):
    """What a loaded engine is."""

    fingerprint: str  # Of the weights, the configuration and the tokenizer.
    dtype: str
    device: str
    backend: str
    max_jobs: int
    context: int
    kv_tokens: int
    chat_template: bool = False  # Whether it has one, and so takes `messages`.
    revision: str | None = None  # As it was given,
    quantize: str | None = None  # and so is this.
    kind: str = "generate"  # Of the jobs that its model runs.
    images: bool = False  # Whether it takes them.
    adapters: Sequence[str] = ()  # The names of those that it has just now.


class Load(NamedTuple):
    """How busy an engine is. The counts from `started` on only ever grow."""

    kv_use: float  # The share of pages that running sequences hold.
    starved: bool  # A sequence is waiting for pages, so another job would only wait too.
    free_tokens: int  # How many more prompt tokens would find pages, once the waiting have theirs.
    waiting: int  # Sequences that no step has had room for yet.
    stalled: list[str]  # While any lacks pages or a slot: the lease ids of those that wait.
    started: int  # Jobs. Those that were sent after this many are in none of the figures above.
    prompt_tokens: int
    generated_tokens: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # The drafted ones that were right.
    cache_queried_tokens: int = 0  # Prompt tokens that were looked up in the prefix cache,
    cached_tokens: int = 0  # and those that were found there.
    preemptions: int = 0
    # By priority: how many tokens a new job would gain over `free_tokens`, by preempting jobs of
    # lower priorities and going ahead of them.
    preemptible_tokens: Sequence[int] = (0, 0, 0)
    starved_priority: int = LOW  # While it is starved: that of the sequence that lacks pages.
    max_jobs: int = 0  # How many its server can run just now. 0 if the profile's number holds.
    outage: bool = False  # Its server is away, so it would return any job at once.


class JobEngine(Protocol):
    """What an engine process runs: jobs in, chunks out."""

    profile: Profile

    @property
    def idle(self) -> bool: ...

    @property
    def starved(self) -> bool: ...

    def start(self, assignment: Assignment) -> None: ...

    def drop(self, lease_id: str) -> None: ...

    def wait(self, orders: socket) -> None:
        """Sleep until there is a step to take, or `orders` is readable."""

    def step(self) -> list[EncodedChunk]: ...

    def take_returned(self) -> list[Returned]:
        """The jobs that the last step gave up. It has returned their chunks."""

    def load(self) -> Load: ...
