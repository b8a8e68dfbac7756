"""The endpoints that generate, for the gateway's routes and for the lines of a Batch file."""

from typing import NamedTuple

from tokenspool.producer.openai.chat import ChatRequest, ChatResponse
from tokenspool.producer.openai.completions import CompletionRequest, CompletionResponse
from tokenspool.producer.openai.request import Request
from tokenspool.producer.openai.response import Response


class Endpoint(NamedTuple):
    request: type[Request]
    response: type[Response]


ENDPOINTS = {
    "/v1/chat/completions": Endpoint(ChatRequest, ChatResponse),
    "/v1/completions": Endpoint(CompletionRequest, CompletionResponse),
}
