"""The routes under /v1. Their jobs last only as long as the request."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any
from urllib.parse import unquote

import fastapi
from fastapi.sse import format_sse_event

from tokenspool.producer.client.async_client import AsyncHandle
from tokenspool.producer.gateway.failures import as_api_error
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.transport import (
    EventStream,
    event,
    json_response,
    read_json,
    unless_left,
)
from tokenspool.producer.openai.endpoints import ENDPOINTS, Endpoint
from tokenspool.producer.openai.errors import error_body
from tokenspool.producer.openai.request import Translation
from tokenspool.producer.openai.response import Response
from tokenspool.schemas.chunk import Chunk, Result
from tokenspool.schemas.errors import TokenspoolError

_DONE = format_sse_event(data_str="[DONE]")


def openai_routes(queue: QueueClient, defaults: Mapping[str, Any] = {}) -> fastapi.APIRouter:
    """`defaults` are job fields that a request may override."""
    router = fastapi.APIRouter(prefix="/v1")

    @router.get("/models")
    async def list_models() -> fastapi.Response:
        return json_response({"object": "list", "data": list(map(_model, await queue.models()))})

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> fastapi.Response:
        await queue.require(unquote(name))
        return json_response(_model(unquote(name)))

    for path, endpoint in ENDPOINTS.items():
        router.post(path.removeprefix("/v1"))(_generating(queue, endpoint, defaults))
    return router


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "tokenspool"}


def _generating(
    queue: QueueClient, endpoint: Endpoint, defaults: Mapping[str, Any]
) -> Callable[[fastapi.Request], Awaitable[fastapi.Response]]:
    async def answer(http: fastapi.Request) -> fastapi.Response:
        # Large requests and answers are translated in a thread, so that others' streams flow on.
        body = await read_json(http)
        request = await asyncio.to_thread(lambda: endpoint.request.read(body).translate(defaults))
        await queue.require(request.model)
        response = endpoint.response(request)
        if request.stream:
            return EventStream(_events(queue, request, response), _failure_events)
        async with queue.submitted(request, response.id) as handles:
            results = await unless_left(http.receive, _results(handles))
        return await asyncio.to_thread(lambda: json_response(response.body(results)))

    return answer


async def _events(
    queue: QueueClient, request: Translation, response: Response
) -> AsyncGenerator[bytes]:
    async with (
        queue.submitted(request, response.id) as handles,
        aclosing(_interleaved(handles)) as chunks,
    ):
        async for index, chunk in chunks:
            if events := b"".join(map(event, response.events(index, chunk))):
                yield events
    if request.include_usage:
        yield event(response.usage_event())
    yield _DONE


def _failure_events(error: TokenspoolError) -> bytes:
    return event(error_body(as_api_error(error))) + _DONE


async def _results(handles: Sequence[AsyncHandle]) -> list[Result]:
    """The first job to fail ends the wait for the others."""
    waits = [asyncio.create_task(handle.result()) for handle in handles]
    try:
        return await asyncio.gather(*waits)
    finally:
        for wait in waits:
            wait.cancel()


async def _interleaved(handles: Sequence[AsyncHandle]) -> AsyncGenerator[tuple[int, Chunk]]:
    """Each job's chunks as they come, with the job's index."""
    # Bounded, so that what a slow caller has yet to read waits in Redis and not here.
    arrivals: asyncio.Queue[tuple[int, Chunk] | Exception] = asyncio.Queue(len(handles))

    async def follow(index: int, handle: AsyncHandle) -> None:
        try:
            async for chunk in handle.stream():
                await arrivals.put((index, chunk))
        except Exception as error:
            await arrivals.put(error)

    readers = [asyncio.create_task(follow(*each)) for each in enumerate(handles)]
    try:
        unfinished = len(handles)
        while unfinished:
            arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            unfinished -= arrival[1].finish_reason is not None
            yield arrival
    finally:
        for reader in readers:
            reader.cancel()
