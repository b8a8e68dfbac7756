"""The routes under /jobs. Their jobs outlive the request, and any gateway can read them."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import asdict
from typing import Any
from urllib.parse import quote, unquote

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tokenspool.producer.client.async_client import AsyncHandle
from tokenspool.producer.gateway.auth import events_url
from tokenspool.producer.gateway.queue_client import Spool
from tokenspool.producer.gateway.transport import EventStream, event, json_response, read_json
from tokenspool.producer.openai.errors import refusal
from tokenspool.producer.openai.request import split_model
from tokenspool.producer.openai.scheduling import take_scheduling
from tokenspool.schemas.errors import (
    ApiError,
    JobFailed,
    OutputChanged,
    RedisUnreachable,
    UnknownJob,
)
from tokenspool.schemas.job import explain, parse_large_job
from tokenspool.schemas.ledger import Status
from tokenspool.schemas.ledger.keys import read_cursor

_RETRY = b"retry: 1000\n\n"  # How many milliseconds a browser waits before it reconnects.


class _Options(BaseModel):
    """The keys that stand beside the model and a job's fields in `POST /jobs` alone."""

    model_config = ConfigDict(strict=True)

    id: str | None = Field(default=None, min_length=1)
    interval: float | None = Field(default=None, gt=0, le=1e9)


def job_routes(spool: Spool, api_key: str | None) -> APIRouter:
    router = APIRouter(prefix="/jobs")

    @router.post("")
    async def submit(http: Request) -> Response:
        model, fields = split_model(await read_json(http))
        options = _take_options(fields).model_dump() | asdict(take_scheduling(fields))
        job = await asyncio.to_thread(parse_large_job, fields)
        await spool.require(model)
        handle = await spool.client.submit(job, model=model, **options)
        path = f"/jobs/{quote(handle.id, safe='')}"
        response = json_response({"id": handle.id, "events": events_url(path, api_key)}, 201)
        response.headers["Location"] = path
        return response

    @router.get("/{id}")
    async def read(id: str) -> Response:
        handle = spool.client.job(unquote(id))
        status = _known(handle, await handle.status())
        if status != "done":
            return json_response({"id": handle.id, "status": status})
        try:
            result = await handle.result()
        except JobFailed as failure:
            result = failure.result
        return json_response({"id": handle.id, "status": status} | result.model_dump(mode="json"))

    @router.delete("/{id}")
    async def cancel(id: str) -> Response:
        handle = spool.client.job(unquote(id))
        return json_response({"id": handle.id, "status": _known(handle, await handle.cancel())})

    @router.get("/{id}/events")
    async def follow(id: str, http: Request) -> Response:
        after = _after(http)
        handle = spool.client.job(unquote(id))
        try:
            status = _known(handle, await handle.status())
        except RedisUnreachable:
            if "last-event-id" not in http.headers:
                raise
            # An error status would make an EventSource give up for good, in mid-stream.
            return Response(_RETRY, media_type=EventStream.media_type)
        if status == "done":
            with suppress(OutputChanged):  # An EventSource can be told of that only by an event.
                async with aclosing(handle.stream(after)) as chunks:
                    if await anext(chunks, None) is None:
                        return Response(status_code=204)  # Tells an EventSource not to come back.
        return EventStream(_events(spool.reader.job(handle.id), after))

    return router


def _take_options(fields: dict[str, Any]) -> _Options:
    try:
        return _Options(**{key: fields.pop(key) for key in _Options.model_fields if key in fields})
    except ValidationError as error:
        raise refusal(explain(error)) from None


def _known(handle: AsyncHandle, status: Status) -> Status:
    if status == "unknown":
        raise UnknownJob(f"there is no job {handle.id!r:.200}: never submitted, or expired")
    return status


def _after(http: Request) -> str:
    """A reconnecting browser sends the header along with the URL that it began with."""
    cursor = http.headers.get("last-event-id") or http.query_params.get("after") or "0"
    try:
        read_cursor(cursor)
    except ValueError:
        message = f"Last-Event-ID and after take an event's id, like 3-0, not {cursor!r:.60}"
        raise ApiError(message) from None
    return cursor


async def _events(handle: AsyncHandle, after: str) -> AsyncGenerator[bytes]:
    yield _RETRY
    try:
        async with aclosing(handle.stream(after)) as chunks:
            async for chunk in chunks:
                yield event(chunk.model_dump(mode="json"), id=chunk.cursor)
    except OutputChanged as error:
        failure = {"code": "output_changed", "message": str(error)}
        yield event({"finish_reason": "error", "error": failure})
    except (RedisUnreachable, UnknownJob):
        pass  # The reader that finds no last chunk asks again, and is then told how things stand.
