"""The routes under /v1. Their jobs last only as long as the request."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict
from typing import Any
from urllib.parse import unquote

import fastapi

from tokenspool.producer.client.async_client import AsyncHandle
from tokenspool.producer.gateway.failures import as_api_error
from tokenspool.producer.gateway.queue_client import LEASE, Spool
from tokenspool.producer.gateway.transport import (
    EventStream,
    event,
    json_response,
    read_json,
    unless_left,
)
from tokenspool.producer.openai.errors import error_body
from tokenspool.producer.openai.request import ApiRequest, read_request
from tokenspool.producer.openai.response import Response
from tokenspool.schemas.chunk import Chunk, Result
from tokenspool.schemas.errors import ApiError, TokenspoolError, UnknownJob

_DONE = b"data: [DONE]\n\n"


def openai_routes(spool: Spool, defaults: Mapping[str, Any] = {}) -> fastapi.APIRouter:
    """`defaults` are job fields that a request may override."""
    router = fastapi.APIRouter(prefix="/v1")

    @router.get("/models")
    async def list_models() -> fastapi.Response:
        return json_response({"object": "list", "data": list(map(_model, await spool.models()))})

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> fastapi.Response:
        await spool.require(unquote(name))
        return json_response(_model(unquote(name)))

    @router.post("/completions")
    async def complete(http: fastapi.Request) -> fastapi.Response:
        return await _answer(spool, http, defaults, chat=False)

    @router.post("/chat/completions")
    async def chat(http: fastapi.Request) -> fastapi.Response:
        return await _answer(spool, http, defaults, chat=True)

    return router


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "tokenspool"}


async def _answer(
    spool: Spool, http: fastapi.Request, defaults: Mapping[str, Any], *, chat: bool
) -> fastapi.Response:
    # Large requests and answers are translated in a thread, so that others' streams flow on.
    body = await read_json(http)
    request = await asyncio.to_thread(read_request, body, chat=chat, defaults=defaults)
    await spool.require(request.model)
    response = Response(request)
    if request.stream:
        return EventStream(_events(spool, request, response), _failure_events)
    async with _submitted(spool, request, response.id) as handles:
        results = await unless_left(http.receive, _results(handles))
    return await asyncio.to_thread(lambda: json_response(response.body(results)))


async def _events(spool: Spool, request: ApiRequest, response: Response) -> AsyncGenerator[bytes]:
    async with (
        _submitted(spool, request, response.id) as handles,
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


@asynccontextmanager
async def _submitted(
    spool: Spool, request: ApiRequest, id: str
) -> AsyncIterator[list[AsyncHandle]]:
    """Run the request's jobs. However it ends, none goes on and none is left in Redis."""
    ids = [f"{id}-{index}" for index in range(len(request.jobs))]
    pin = id if len(ids) > 1 else None  # All the choices come from the same weights.
    options = asdict(request.scheduling)
    options |= {"pin": pin, "caller": spool.name, "lease": LEASE}
    submits = (
        spool.client.submit(job, id=job_id, model=request.model, usage=True, **options)
        for job, job_id in zip(request.jobs, ids, strict=True)
    )
    try:
        await asyncio.gather(*submits)
        yield [spool.reader.job(job_id) for job_id in ids]
    except UnknownJob:
        # The caller never named the job, so a 404 would mislead; sending again is the cure.
        raise ApiError("Redis lost the request's job", "job_lost") from None
    finally:
        # A client's calls run in order, so none of these overtakes its submit.
        await asyncio.shield(_clean_up(spool, ids, pin))


async def _clean_up(spool: Spool, ids: list[str], pin: str | None) -> None:
    await asyncio.gather(*map(spool.discard, ids), return_exceptions=True)
    if pin:
        await spool.client.unpin(pin)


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

    followers = [asyncio.create_task(follow(*each)) for each in enumerate(handles)]
    try:
        unfinished = len(handles)
        while unfinished:
            arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            unfinished -= arrival[1].finish_reason is not None
            yield arrival
    finally:
        for follower in followers:
            follower.cancel()
