"""The endpoints that the lines of a Batch file may name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokenspool.producer.openai.chat import ChatRequest, ChatResponse
from tokenspool.producer.openai.completions import CompletionRequest, CompletionResponse
from tokenspool.producer.openai.embeddings import EmbeddingsRequest, EmbeddingsResponse
from tokenspool.producer.openai.request import Request, Translation
from tokenspool.producer.openai.response import Response
from tokenspool.producer.openai.responses.builder import ResponseBuilder
from tokenspool.producer.openai.responses.request import ResponsesRequest


class Endpoint(NamedTuple):
    request: type[Request | ResponsesRequest | EmbeddingsRequest]
    response: Callable[[Translation[Any]], Response | ResponseBuilder | EmbeddingsResponse]


ENDPOINTS = {
    "/v1/chat/completions": Endpoint(ChatRequest, ChatResponse),
    "/v1/completions": Endpoint(CompletionRequest, CompletionResponse),
    "/v1/responses": Endpoint(ResponsesRequest, ResponseBuilder.for_request),
    "/v1/embeddings": Endpoint(EmbeddingsRequest, EmbeddingsResponse),
}
