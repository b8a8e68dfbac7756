"""Anthropic's routes."""

import asyncio
from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Request, Response

from tokenspool.producer.anthropic.builder import MessageBuilder
from tokenspool.producer.anthropic.request import CountTokensRequest, MessagesRequest
from tokenspool.producer.gateway.answering import Framing, answer, results_of
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.transport import json_response, named_event, read_body

# A client that gives up on a silent stream may count events, and not comments.
_FRAMING = Framing(named_event, heartbeat=named_event({"type": "ping"}))


def anthropic_routes(queue: QueueClient, defaults: Mapping[str, Any]) -> APIRouter:
    router = APIRouter(prefix="/v1/messages")

    @router.post("")
    async def create_message(http: Request) -> Response:
        body = await read_body(http, MessagesRequest)
        request = await asyncio.to_thread(body.translate, defaults)
        return await answer(http, queue, request, MessageBuilder(request), _FRAMING)

    @router.post("/count_tokens")
    async def count_message_tokens(http: Request) -> Response:
        body = await read_body(http, CountTokensRequest)
        [result] = await results_of(http, queue, await asyncio.to_thread(body.translate, defaults))
        return json_response({"input_tokens": result.prompt_tokens})

    return router
