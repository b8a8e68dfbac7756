"""/v1/embeddings: its request as jobs, and their output as its answer."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field

from tokenspool.producer.client.pooling import vectors_of
from tokenspool.producer.openai.errors import raise_if_failed
from tokenspool.producer.openai.request import Translation, refusal
from tokenspool.producer.openai.scheduling import SubmitBody
from tokenspool.schemas.chunk import Result, base64_of
from tokenspool.schemas.errors import ApiError, InvalidJob, JobFailed, first_line
from tokenspool.schemas.formats import FORMAT
from tokenspool.schemas.pooling import MAX_TEXTS, AnyJob, in_bundles, parse_any_job
from tokenspool.schemas.submission import OPTION_NAMES, SubmitOptions

TEXTS_PER_JOB = 256  # More than a client's, since a tenant's limit counts a request's jobs.
_SEND_TEXT = "send text, which in LangChain takes check_embedding_ctx_length=False"


class PoolingRequest(SubmitBody):
    truncate: bool = Field(default=False, description="Cut a text that is too long for the model.")
    truncate_prompt_tokens: Literal[-1] | None = Field(default=None, description="As `truncate`.")
    user: Any = Field(default=None, description="Ignored.")

    @property
    def truncates(self) -> bool:
        return self.truncate or self.truncate_prompt_tokens is not None

    def checked_options(self) -> SubmitOptions:
        options = self.take_options()
        for name in self.rest:
            raise refusal(name, [*type(self).model_fields, *OPTION_NAMES], {})
        return options


class EmbeddingsRequest(PoolingRequest):
    input: Any = Field(description=f"A text, or a list of up to {MAX_TEXTS:,}.")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Any = Field(default=None, description="Keep only this many of a vector's numbers.")
    prompt_name: Any = Field(default=None, description="Which of the model's prompts to use.")

    def with_text(self) -> Self:
        """In this API, token ids are those of OpenAI's own tokenizer, and LangChain sends such."""
        texts = self._listed()
        if type(texts[0]) is int:
            texts = [texts]
        if not isinstance(texts[0], list):
            return self
        return self.model_copy(update={"input": _decoded(texts)})

    def translate(
        self, defaults: Mapping[str, Any] = {}, format: int = FORMAT
    ) -> Translation[AnyJob]:
        texts = self._listed()
        shared = {name: defaults.get(name) for name in ("prompt_name", "dimensions")}
        shared |= self.model_dump(include={*shared}, exclude_none=True)
        shared |= {"kind": "embed", "truncate": self.truncates or defaults.get("truncate")}
        jobs = [
            parse_any_job(shared | {"inputs": each}) for each in in_bundles(texts, TEXTS_PER_JOB)
        ]
        echo = {"encoding_format": self.encoding_format}
        return Translation(self.model, jobs, self.checked_options(), echo=echo)

    def _listed(self) -> list[Any]:
        texts = [self.input] if isinstance(self.input, str) else self.input
        if not (isinstance(texts, list) and texts) or (
            len(texts) > MAX_TEXTS and type(texts[0]) is not int
        ):
            raise InvalidJob.about(
                "input", f"must be a text, or a list of 1 to {MAX_TEXTS:,} texts"
            )
        return texts


def _decoded(texts: list[Any]) -> list[str]:
    """Another tokenizer's ids are hardly ever what this one makes of the text that they spell."""
    import tiktoken

    try:
        encoding = tiktoken.get_encoding("cl100k_base")
    except (OSError, ValueError) as error:
        cause = f"has token ids, and tiktoken has no vocabulary for them ({first_line(error):.80})"
        raise InvalidJob.about("input", f"{cause}; {_SEND_TEXT}") from None
    decoded = []
    for index, ids in enumerate(texts):
        try:
            decoded.append(encoding.decode(ids))
        except (KeyError, OverflowError, TypeError):
            decoded.append("?")
        if encoding.encode_ordinary(decoded[-1]) != ids:
            raise InvalidJob.about(
                "input", f"is not tokens of OpenAI's cl100k_base; {_SEND_TEXT}", index
            )
    return decoded


class EmbeddingsResponse:
    def __init__(self, request: Translation[AnyJob]) -> None:
        self._request = request

    def body(self, results: Sequence[Result]) -> dict[str, Any]:
        """One text that fails makes it raise `ApiError`, as in OpenAI's API."""
        vectors: list[Any] = []
        for result in results:
            raise_if_failed(result)
            try:
                vectors += vectors_of(result, len(vectors))
            except JobFailed:
                assert result.error
                raise ApiError(result.error.message, result.error.code, "input") from None
        if self._request.echo["encoding_format"] == "base64":
            vectors = [*map(base64_of, vectors)]
        tokens = sum(result.prompt_tokens or 0 for result in results)
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "index": index, "embedding": each}
                for index, each in enumerate(vectors)
            ],
            "model": self._request.model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
