"""A job's output: the chunks on its stream, and the result that is their fold."""

import base64
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from tokenspool.schemas.errors import InvalidJob, JobFailed

FinishReason = Literal["stop", "length", "time_limit", "cancelled", "error"]
Parsed = TypeVar("Parsed", bound=BaseModel)


def piece_as_text(piece: bytes) -> str:
    """A token's bytes as JSON can hold them, in a form that gives the bytes back."""
    return piece.replace(b"\\", b"\\\\").decode(errors="backslashreplace")


Piece = Annotated[bytes, PlainSerializer(piece_as_text, return_type=str, when_used="json")]


def floats_of(packed: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(packed) // 4}f", packed)


def base64_of(vector: Sequence[float]) -> str:
    """Of its little-endian float32."""
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


# On the wire it is `bin`, of little-endian float32.
Vector = Annotated[
    list[float], BeforeValidator(lambda sent: floats_of(sent) if type(sent) is bytes else sent)
]


class Alternative(NamedTuple):
    id: int
    piece: Piece
    logprob: float


# Before version 2.14, pydantic ignores the serializer of a `Piece` that is inside a named tuple.
Likeliest = Annotated[
    list[Alternative],
    PlainSerializer(
        lambda top: [[id, piece_as_text(piece), logprob] for id, piece, logprob in top],
        when_used="json",
    ),
]


class Failure(BaseModel):
    code: str
    message: str


class ToolCall(BaseModel):
    id: str
    name: str
    arguments: str = Field(description="A JSON object, as text.")

    def as_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class ToolCallDelta(BaseModel):
    """The next piece of a call. Its first piece names it, and its last has a `status`."""

    index: int = Field(description="Which call it is, among all that the job has begun.")
    id: str | None = None
    name: str | None = None
    text_offset: int | None = Field(
        default=None, description="How many characters of the job's text come before the call."
    )
    arguments: str = ""
    status: Literal["completed", "incomplete"] | None = None
    written: str | None = Field(
        default=None, description="All that the model wrote for a call that is incomplete."
    )


class AdapterInfo(BaseModel):
    name: str
    fingerprint: str


class ModelInfo(BaseModel):
    name: str
    fingerprint: str
    dtype: str
    adapter: AdapterInfo | None = None

    @model_serializer(mode="wrap")
    def _adapter_only_if_any(self, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        return {key: value for key, value in dump(self).items() if value is not None}


def is_same_fingerprint(stored: str, current: str) -> bool:
    """Work that was stored in format 1 has only the first 16 digits of a fingerprint."""
    return stored in (current, current[:16])


class Timings(BaseModel):
    """Seconds from submission to the first start, the first token and the end."""

    queued: float
    first_token: float
    total: float


class _Output(BaseModel):
    """A key that was not asked for reads as None, and is absent from `model_dump()`."""

    model_config = ConfigDict(defer_build=True)

    text: str = ""
    finish_reason: FinishReason | None = None
    error: Failure | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None

    reasoning: str | None = None
    reasoning_tokens: int | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_deltas: list[ToolCallDelta] | None = None

    token_ids: list[int] | None = None
    pieces: list[Piece] | None = None
    logprobs: list[float] | None = None
    ranks: list[int] | None = None
    top_logprobs: list[Likeliest] | None = None

    prompt: str | None = None
    prompt_token_ids: list[int] | None = None
    prompt_pieces: list[Piece] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_ranks: list[int | None] | None = None
    prompt_top_logprobs: list[Likeliest | None] | None = None

    candidate_logprobs: list[float] | None = None
    candidate_token_ids: list[list[int]] | None = None

    embedding: Vector | None = None
    # For a job with `inputs`, one item for each. A text that failed has an error, and no vector.
    embeddings: list[Vector | None] | None = None
    input_tokens: list[int] | None = None
    input_errors: list[Failure | None] | None = None
    scores: list[float] | None = None

    token_counts: list[int] | None = None
    stop_reason: Literal["eos", "string", "token"] | None = None
    stop_string: str | None = None
    seed: int | None = None
    model: ModelInfo | None = None
    timings: Timings | None = None
    cached_tokens: int | None = None

    # A return annotation would replace the model's own JSON Schema.
    @model_serializer(mode="wrap")
    def _only_what_was_sent(self, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        sent = self.__pydantic_fields_set__
        return {key: value for key, value in dump(self).items() if key in sent}


class Chunk(_Output):
    """One entry of a job's stream."""

    seq: int = Field(default=0, exclude=True, description="Its number, from 1.")
    era: int = Field(default=0, exclude=True, description="Not 0 after a restart of Redis.")

    @property
    def cursor(self) -> str:
        """For a later `after`. Unlike `seq`, it shows if Redis has lost this chunk meanwhile."""
        return f"{self.seq}-{self.era}"


class Result(_Output):
    """All of a job's chunks, folded."""

    id: str

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the `messages` of the conversation's next job."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_openai() for call in self.tool_calls]
        return message

    @property
    def perplexity(self) -> float | None:
        """Of the scored prompt tokens; None if there are none."""
        scores = [score for score in self.prompt_logprobs or () if score is not None]
        return math.exp(min(-math.fsum(scores) / len(scores), 700)) if scores else None

    @property
    def candidate_probs(self) -> list[float] | None:
        """The candidates' probabilities, in their order, normalised to sum to 1."""
        if not self.candidate_logprobs:
            return None
        best = max(self.candidate_logprobs)
        weights = [math.exp(score - best) for score in self.candidate_logprobs]
        total = math.fsum(weights)
        return [weight / total for weight in weights]

    def parse(self, model: type[Parsed]) -> Parsed:
        """The text as an instance of a pydantic class, such as the job's `json_schema`.

        Raises `JobFailed` if the job failed, or with the code `incomplete_output` if it was cut
        short. Text that is complete and does not fit raises pydantic's `ValidationError`.
        """
        if self.error:
            raise JobFailed(self)
        if self.finish_reason != "stop":
            limit = "time_limit" if self.finish_reason == "time_limit" else "max_tokens"
            remedy = "submit it again" if self.finish_reason == "cancelled" else f'raise "{limit}"'
            message = f"its JSON was cut short ({self.finish_reason}); {remedy}"
            failure = Failure(code="incomplete_output", message=message)
            raise JobFailed(self.model_copy(update={"error": failure}))
        return model.model_validate_json(self.text)


def fold(id: str, chunks: Iterable[Mapping[str, Any]]) -> Result:
    """Join decoded chunks: text, reasoning and arrays are concatenated. The rest is set once."""
    texts: list[str] = []
    thoughts: list[str] = []
    folded: dict[str, Any] = {}
    for chunk in chunks:
        for key, value in chunk.items():
            if key == "text":
                texts.append(value)
            elif isinstance(value, list):
                folded.setdefault(key, []).extend(value)
            elif key == "reasoning":
                thoughts.append(value)
            else:
                folded[key] = value
    if thoughts:
        folded["reasoning"] = "".join(thoughts)
    return Result.model_validate({**folded, "id": id, "text": "".join(texts)})


def refused(id: str, error: InvalidJob) -> Result:
    """The result of a job that was not accepted."""
    failure = {"code": error.code, "message": str(error)}
    return fold(id, [{"finish_reason": "error", "completion_tokens": 0, "error": failure}])
