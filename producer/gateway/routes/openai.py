"""OpenAI's routes for models, chats, completions, decisions and embeddings. And reranking."""

import asyncio
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter, Request, Response
from fastapi.sse import format_sse_event

from tokenspool.producer.gateway.access import access_of
from tokenspool.producer.gateway.answering import Framing, answer, results_of
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.transport import event, json_response, read_body
from tokenspool.producer.openai.chat import ChatRequest, ChatResponse
from tokenspool.producer.openai.completions import CompletionRequest, CompletionResponse
from tokenspool.producer.openai.decisions import DecisionsRequest
from tokenspool.producer.openai.embeddings import EmbeddingsRequest, EmbeddingsResponse
from tokenspool.producer.openai.rerank import RerankRequest
from tokenspool.producer.openai.targets import Target
from tokenspool.schemas.errors import ApiError

_FRAMING = Framing(event, end=format_sse_event(data_str="[DONE]"))


def openai_routes(queue: QueueClient, defaults: Mapping[str, Any] = {}) -> APIRouter:
    """`defaults` are job fields that a request may override."""
    router = APIRouter(prefix="/v1")

    @router.get("/models")
    async def list_models(http: Request) -> Response:
        targets, contexts = await queue.targets(access_of(http)), await queue.contexts()
        return json_response(
            {"object": "list", "data": [_model(each, contexts) for each in targets]}
        )

    @router.get("/models/{name:path}")
    async def get_model(name: str, http: Request) -> Response:
        target = await queue.require(unquote(name), access_of(http))
        if target.adapter and target not in await queue.targets():
            raise ApiError(
                f"no worker lists the adapter {target.adapter!r}", "model_not_found", "model"
            )
        return json_response(_model(target, await queue.contexts()))

    @router.post("/chat/completions")
    async def create_chat_completion(http: Request) -> Response:
        body = await read_body(http, ChatRequest)
        request = access_of(http).admit(await asyncio.to_thread(body.translate, defaults))
        return await answer(http, queue, request, ChatResponse(request), _FRAMING)

    @router.post("/completions")
    async def create_completion(http: Request) -> Response:
        body = await read_body(http, CompletionRequest)
        request = await asyncio.to_thread(body.translate, defaults)
        return await answer(http, queue, request, CompletionResponse(request), _FRAMING)

    @router.post("/decisions")
    async def create_decision(http: Request) -> Response:
        body = await read_body(http, DecisionsRequest)
        request = await asyncio.to_thread(body.translate)
        return json_response(body.body(await results_of(http, queue, request)))

    @router.post("/embeddings")
    async def create_embeddings(http: Request) -> Response:
        body = await read_body(http, EmbeddingsRequest)
        await queue.require(body.model, access_of(http))
        request = await asyncio.to_thread(lambda: body.with_text().translate())
        results = await results_of(http, queue, request)
        return await asyncio.to_thread(
            lambda: json_response(EmbeddingsResponse(request).body(results))
        )

    @router.post("/rerank")
    async def rerank(http: Request) -> Response:
        body = await read_body(http, RerankRequest)
        [result] = await results_of(http, queue, await asyncio.to_thread(body.translate))
        return json_response(body.body(result))

    return router


def _model(target: Target, contexts: Mapping[str, int]) -> dict[str, Any]:
    model = {"id": str(target), "object": "model", "created": 0, "owned_by": "tokenspool"}
    parent = {"parent": target.model} if target.adapter else {}  # As in vLLM.
    return model | {"max_model_len": contexts.get(target.model)} | parent
