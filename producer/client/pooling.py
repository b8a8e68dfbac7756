"""What `embed` and `rerank` send, and what they make of the results."""

from collections.abc import Iterable
from typing import Any

from tokenspool.schemas.chunk import Failure, Result
from tokenspool.schemas.errors import JobFailed
from tokenspool.schemas.submission import SubmitOptions

EMBED_WINDOW = 64  # Jobs in flight, each of many texts.


class EmbedOptions(SubmitOptions, total=False):
    model: str | None
    prompt_name: str | None
    dimensions: int | None
    truncate: bool


def take_embed_fields(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.pop(name, None) for name in ("prompt_name", "dimensions", "truncate")}


def rerank_job(query: str, documents: Iterable[str], truncate: bool) -> dict[str, Any]:
    """One string is left for the job to refuse, or each of its letters would be a document."""
    listed = documents if isinstance(documents, str) else [*documents]
    return {"kind": "rerank", "query": query, "documents": listed, "truncate": truncate}


def succeeded(result: Result) -> Result:
    if result.finish_reason == "cancelled":
        result.error = Failure(code="cancelled", message="the job was cancelled")
    if result.error:
        raise JobFailed(result)
    return result


def vectors_of(result: Result, first: int) -> list[list[float]]:
    """Of a job with `inputs`, whose first is the caller's text number `first`."""
    for index, error in enumerate(result.input_errors or (), first):
        if error:
            result.error = Failure(code=error.code, message=f"input[{index}]: {error.message}")
            break
    return [vector or [] for vector in succeeded(result).embeddings or ()]
