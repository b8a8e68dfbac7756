"""The endpoints that the lines of a Batch file may name."""

from collections.abc import Callable
from typing import NamedTuple

from tokenspool.producer.openai.chat import ChatRequest, ChatResponse
from tokenspool.producer.openai.completions import CompletionRequest, CompletionResponse
from tokenspool.producer.openai.request import Request, Translation
from tokenspool.producer.openai.response import Response
from tokenspool.producer.openai.responses.builder import ResponseBuilder
from tokenspool.producer.openai.responses.request import ResponsesRequest


class Endpoint(NamedTuple):
    request: type[Request | ResponsesRequest]
    response: Callable[[Translation], Response | ResponseBuilder]


ENDPOINTS = {
    "/v1/chat/completions": Endpoint(ChatRequest, ChatResponse),
    "/v1/completions": Endpoint(CompletionRequest, CompletionResponse),
    "/v1/responses": Endpoint(ResponsesRequest, ResponseBuilder.for_request),
}
