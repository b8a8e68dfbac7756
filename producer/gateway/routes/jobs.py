"""The routes for one job, under /jobs. It outlives the request, and any gateway can read it."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import quote, unquote

from fastapi import APIRouter, Request, Response
from pydantic import Field

from tokenspool.producer.client.async_client import AsyncHandle, new_id
from tokenspool.producer.gateway.access import access_of
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.transport import (
    RETRY,
    EventStream,
    come_back_later,
    event,
    json_response,
    read_json,
)
from tokenspool.producer.openai.scheduling import SubmitBody
from tokenspool.schemas.errors import (
    ApiError,
    JobFailed,
    OutputChanged,
    RedisUnreachable,
    UnknownJob,
)
from tokenspool.schemas.ledger import Status
from tokenspool.schemas.ledger.keys import read_cursor
from tokenspool.schemas.pooling import parse_any_job
from tokenspool.schemas.submission import Name


class NewJob(SubmitBody):
    """The body of `POST /jobs`: these keys, submit options, and a job's fields."""

    id: Name | None = None
    notify: Name | None = Field(default=None, description="Tell this stream in Redis of its end.")


def job_routes(queue: QueueClient) -> APIRouter:
    router = APIRouter(prefix="/jobs")

    async def find(id: str, http: Request) -> AsyncHandle:
        """Another tenant's job is as unknown as one that was never submitted."""
        access = access_of(http)
        if access.admin:
            return queue.client.job(unquote(id))
        for stored in access.stored_ids(unquote(id)):
            if await queue.tenants.of_job(stored) == access.tenant:
                return queue.client.job(stored)
        raise _unknown(id)

    @router.post("")
    async def submit_job(http: Request) -> Response:
        body, access = NewJob.read(await read_json(http)), access_of(http)
        options: dict[str, Any] = {**access.options(body.take_options())}
        options["notify"] = body.notify and access.scoped(body.notify, "notify")
        job, id = await asyncio.to_thread(parse_any_job, body.rest, large=True), body.id or new_id()
        target = await queue.require(body.model, access)
        job = target.applied_to(job)
        await queue.client.submit(job, id=access.scoped(id, "id"), model=target.model, **options)
        path = f"/jobs/{quote(id, safe='')}"
        token = access.token(events := f"{path}/events")
        response = json_response(
            {"id": id, "events": f"{events}?token={token}" if token else events}, 201
        )
        response.headers["Location"] = path
        return response

    @router.get("/{id}")
    async def get_job(id: str, http: Request) -> Response:
        handle = await find(id, http)
        known = {"id": unquote(id), "status": _known(id, await handle.status())}
        if known["status"] != "done":
            return json_response(known)
        try:
            result = await handle.result()
        except JobFailed as failure:
            result = failure.result
        return json_response(known | result.model_dump(mode="json", exclude={"id"}))

    @router.delete("/{id}")
    async def cancel_job(id: str, http: Request) -> Response:
        before = await (await find(id, http)).cancel()
        return json_response({"id": unquote(id), "status": _known(id, before)})

    @router.post("/{id}/retry")
    async def retry_job(id: str, http: Request) -> Response:
        if not await (await find(id, http)).retry():
            raise ApiError("only a job that has failed can be retried", "job_not_failed")
        return json_response({"id": unquote(id), "status": "queued"})

    @router.get("/{id}/events")
    async def follow_job(id: str, http: Request) -> Response:
        after = _after(http)
        try:
            handle = await find(id, http)
            status = _known(id, await handle.status())
        except RedisUnreachable:
            if "last-event-id" not in http.headers:
                raise
            return come_back_later()
        if status == "done":
            with suppress(OutputChanged):  # An EventSource can be told of that only by an event.
                async with aclosing(handle.stream(after)) as chunks:
                    if await anext(chunks, None) is None:
                        return Response(status_code=204)  # Tells an EventSource not to come back.
        return EventStream(_events(queue.reader.job(handle.id), after))

    return router


def _known(id: str, status: Status) -> Status:
    if status == "unknown":
        raise _unknown(id)
    return status


def _unknown(id: str) -> UnknownJob:
    return UnknownJob(f"there is no job {unquote(id)!r:.200}: never submitted, or expired")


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
    yield RETRY
    try:
        async with aclosing(handle.stream(after)) as chunks:
            async for chunk in chunks:
                yield event(chunk.model_dump(mode="json"), id=chunk.cursor)
    except OutputChanged as error:
        failure = {"code": "output_changed", "message": str(error)}
        yield event({"finish_reason": "error", "error": failure})
    except (RedisUnreachable, UnknownJob):
        pass  # The reader that finds no last chunk asks again, and is then told how things stand.
