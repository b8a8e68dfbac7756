"""/v1/rerank, in the form that vLLM has from Jina and Cohere."""

import uuid
from typing import Any

from pydantic import Field, field_validator

from tokenspool.producer.openai.embeddings import PoolingRequest
from tokenspool.producer.openai.request import Translation
from tokenspool.schemas.chunk import Result
from tokenspool.schemas.pooling import MAX_TEXTS, AnyJob, Texts, parse_any_job


class RerankRequest(PoolingRequest):
    query: str
    documents: Texts
    top_n: int = Field(default=0, ge=0, description="Answer with only the best so many; 0 for all.")
    return_documents: bool = True

    @field_validator("documents", mode="before")
    @classmethod
    def _as_texts(cls, documents: object) -> object:
        """Jina's clients may send each as {"text": ...}."""
        if not isinstance(documents, list) or len(documents) > MAX_TEXTS:
            return [documents] if isinstance(documents, str) else documents
        return [
            each["text"] if isinstance(each, dict) and [*each] == ["text"] else each
            for each in documents
        ]

    def translate(self) -> Translation[AnyJob]:
        fields = {"kind": "rerank", "query": self.query, "documents": self.documents}
        job = parse_any_job(fields | {"truncate": self.truncates})
        return Translation(self.model, [job], self.checked_options())

    def body(self, result: Result) -> dict[str, Any]:
        """The best document first."""
        ranked = sorted(enumerate(result.scores or ()), key=lambda each: -each[1])
        return {
            "id": f"rerank-{uuid.uuid4().hex}",
            "model": self.model,
            "results": [
                {"index": index, "relevance_score": score}
                | ({"document": {"text": self.documents[index]}} if self.return_documents else {})
                for index, score in ranked[: self.top_n or None]
            ],
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), result.prompt_tokens),
        }
