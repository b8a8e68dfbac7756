"""What passes between delivery and the engine. Every field is plain enough for msgpack."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Assignment:
    """A claimed job, with whatever earlier owners have published of it."""

    key: str  # Names this claim, so a job that is lost and claimed again has a new one.
    payload: bytes  # The job as it was submitted, not yet validated.
    seed: int  # Drawn at the first claim, and used if the job names none.
    queued: float  # Seconds from submission to the first claim.
    elapsed: float  # Seconds from the first claim to this one.
    first_token: float | None  # Seconds from submission to the first chunk; None if there is none.
    token_ids: list[int]  # The tokens that the published chunks cover.
    interval: float = 0  # Seconds between its chunks, if it wants fewer than a reader would.


@dataclass(frozen=True, slots=True)
class EncodedChunk:
    """A job's next chunk, ready to publish."""

    key: str
    payload: bytes  # The chunk, as msgpack.
    token_ids: list[int]  # The tokens that it covers, whether or not the job asked for them.
    finish_reason: str | None  # Set on the last chunk only.


@dataclass(frozen=True, slots=True)
class Profile:
    """What a loaded engine is."""

    fingerprint: str  # Of the weights, the configuration and the tokenizer.
    dtype: str
    device: str
    backend: str
    max_jobs: int
    context: int
    kv_tokens: int


@dataclass(frozen=True, slots=True)
class Load:
    """How busy an engine is. The token counts only ever grow."""

    kv_use: float  # The share of pages that running sequences hold.
    starved: bool  # A sequence is waiting for pages, so another job would only wait too.
    prompt_tokens: int
    generated_tokens: int
