"""The routes under /jobs. Their jobs outlive the request, and any gateway can read them."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from urllib.parse import quote, unquote

from fastapi import APIRouter, Request, Response
from fastapi.sse import format_sse_event

from tokenspool.producer.client.async_client import AsyncHandle
from tokenspool.producer.gateway.auth import events_url
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.transport import EventStream, event, json_response, read_json
from tokenspool.producer.openai.scheduling import SubmitBody
from tokenspool.schemas.errors import (
    ApiError,
    JobFailed,
    OutputChanged,
    RedisUnreachable,
    UnknownJob,
)
from tokenspool.schemas.job import parse_large_job
from tokenspool.schemas.ledger import Status
from tokenspool.schemas.ledger.keys import read_cursor
from tokenspool.schemas.submission import Name

_RETRY = format_sse_event(retry=1000)  # Milliseconds that a browser waits before it reconnects.


class NewJob(SubmitBody):
    """The body of `POST /jobs`: these keys, submit options, and a job's fields."""

    id: Name | None = None


def job_routes(queue: QueueClient, api_key: str | None) -> APIRouter:
    router = APIRouter(prefix="/jobs")

    @router.post("")
    async def submit_job(http: Request) -> Response:
        body = NewJob.read(await read_json(http))
        options = body.take_options()
        job = await asyncio.to_thread(parse_large_job, body.rest)
        await queue.require(body.model)
        handle = await queue.client.submit(job, id=body.id, model=body.model, **options)
        path = f"/jobs/{quote(handle.id, safe='')}"
        response = json_response({"id": handle.id, "events": events_url(path, api_key)}, 201)
        response.headers["Location"] = path
        return response

    @router.get("/{id}")
    async def get_job(id: str) -> Response:
        handle = queue.client.job(unquote(id))
        status = _known(handle, await handle.status())
        if status != "done":
            return json_response({"id": handle.id, "status": status})
        try:
            result = await handle.result()
        except JobFailed as failure:
            result = failure.result
        return json_response({"id": handle.id, "status": status} | result.model_dump(mode="json"))

    @router.delete("/{id}")
    async def cancel_job(id: str) -> Response:
        handle = queue.client.job(unquote(id))
        return json_response({"id": handle.id, "status": _known(handle, await handle.cancel())})

    @router.get("/{id}/events")
    async def follow_job(id: str, http: Request) -> Response:
        after = _after(http)
        handle = queue.client.job(unquote(id))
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
        return EventStream(_events(queue.reader.job(handle.id), after))

    return router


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
