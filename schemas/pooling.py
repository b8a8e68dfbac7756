"""The jobs that generate nothing: `embed` and `rerank`. And a job of any kind."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.faults import invalid, plain
from tokenspool.schemas.job import Job, Many, parse_job, parse_large_job, unknown_field, whole

MAX_TEXTS = 2048  # Of one job.
# A trip through the queue costs more than a short text does, so clients send this many in a job.
TEXTS_PER_JOB, CHARACTERS_PER_JOB = 64, 2**15

INPUT_FIELDS = ("input", "inputs", "query", "documents")

Texts = Annotated[Many[str], Field(min_length=1, max_length=MAX_TEXTS)]
Dimensions = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(whole)]


class _PoolingJob(BaseModel):
    """A field set to None counts as absent."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", defer_build=True)

    truncate: bool = Field(default=False, description="Cut a text that is too long for the model.")
    include: Many[Literal["model", "timings"]] = Field(
        default_factory=list, description="More keys to report."
    )

    @model_validator(mode="before")
    @classmethod
    def _known_fields_without_nulls(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        kind = cls.__pydantic_fields__["kind"].default
        present = {name: value for name, value in fields.items() if value is not None}
        for name, value in present.items():
            if name not in cls.__pydantic_fields__:
                raise _of_another_kind(str(name), kind) or unknown_field(str(name), cls)
            if not (isinstance(value, list) and len(value) > MAX_TEXTS):  # That is refused unread.
                present[name] = plain(name, value)
        return present


class EmbedJob(_PoolingJob):
    """One text's vector, or with `inputs`, those of several texts that each may fail alone."""

    kind: Literal["embed"] = "embed"
    input: str | None = Field(default=None, description="The text to embed.")
    inputs: Texts | None = Field(default=None, description="Several texts, in place of one.")
    prompt_name: str | None = Field(
        default=None,
        max_length=1024,
        description="Which of the model's prompts goes before a text.",
    )
    dimensions: Dimensions | None = Field(
        default=None, description="Keep only this many of a vector's numbers."
    )

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.input is None) == (self.inputs is None):
            raise InvalidJob('an embed job needs exactly one of "input", "inputs"', field="input")
        return self


class RerankJob(_PoolingJob):
    """How well each document answers the query, by a cross-encoder."""

    kind: Literal["rerank"] = "rerank"
    query: str = Field(description="What to score the documents for.")
    documents: Texts = Field(description="The texts to score.")


PoolingJob = EmbedJob | RerankJob
AnyJob = Job | PoolingJob
KINDS: dict[str, type[AnyJob]] = {"generate": Job, "embed": EmbedJob, "rerank": RerankJob}

_ABILITIES = {"generate": "generates text", "embed": "embeds texts", "rerank": "reranks documents"}
_ROUTES = {"generate": "/v1/chat/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}


def parse_any_job(fields: object, large: bool = False) -> AnyJob:
    """As `parse_job`, for the kind that the fields name."""
    kind = fields.get("kind") if isinstance(fields, Mapping) else None
    if kind is None or kind == "generate":
        try:
            return parse_large_job(fields) if large else parse_job(fields)
        except InvalidJob as error:
            raise _of_another_kind(error.field or "", "generate") or error from None
    if not isinstance(kind, str) or kind not in KINDS:
        raise InvalidJob.about("kind", f"must be generate, embed or rerank, got {kind!r:.60}")
    assert isinstance(fields, Mapping)
    try:
        return KINDS[kind].model_validate({**fields})
    except ValidationError as error:
        raise invalid(error) from None


def wrong_kind(asked: str, model: str, served: str) -> InvalidJob:
    message = (
        f"the model {model!r} {_ABILITIES[served]}, and cannot {asked}; send it a job of the kind"
        f' "{served}", as `run --kind {served}` and {_ROUTES[served]} do'
    )
    return InvalidJob(message, "unsupported", "kind")


def in_bundles(texts: Iterable[str], most: int = TEXTS_PER_JOB) -> Iterator[list[str]]:
    """Runs of texts, each for one job. Raises `InvalidJob`, with its index, for a bad one."""
    bundle: list[str] = []
    size = 0
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InvalidJob.about("input", f"must be text, not {type(text).__name__}", index)
        try:
            length = len(plain("input", text))
        except InvalidJob:
            raise InvalidJob.about("input", "has a lone surrogate", index) from None
        if bundle and (
            len(bundle) == most or size + length > CHARACTERS_PER_JOB * most / TEXTS_PER_JOB
        ):
            yield bundle
            bundle, size = [], 0
        bundle.append(text)
        size += length
    if bundle:
        yield bundle


def _of_another_kind(field: str, kind: Any) -> InvalidJob | None:
    owners = [name for name, model in KINDS.items() if field in model.__pydantic_fields__]
    if not owners or kind in owners:
        return None
    return InvalidJob.about(field, f'is for a job of the "kind" {owners[0]}, and this is {kind}')
