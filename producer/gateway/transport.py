"""JSON and server-sent events over HTTP, and callers who leave before the end."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.sse import format_sse_event
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenspool.producer.anthropic import errors as anthropic
from tokenspool.producer.openai.errors import error_body, status_of
from tokenspool.schemas.codec import MAX_CONTAINERS, MAX_ITEMS, MAX_KEYS
from tokenspool.schemas.errors import ApiError, InvalidJob, TokenspoolError
from tokenspool.schemas.faults import Body
from tokenspool.schemas.job import MAX_JOB_BYTES

T = TypeVar("T")
B = TypeVar("B", bound=Body)

MAX_BODY_BYTES = MAX_JOB_BYTES
HEARTBEAT_SECONDS = 15  # Proxies close a connection that is silent while its job waits.
COMMENT = b": waiting\n\n"
RETRY = format_sse_event(retry=1000)  # Milliseconds that a browser waits before it reconnects.


async def limited_body(http: Request, limit: int, too_large: ApiError) -> AsyncGenerator[bytes]:
    """A body that says its length is refused before any of it is read."""
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    async for part in http.stream():
        limit -= len(part)
        if limit < 0:
            raise too_large
        yield part


async def read_json(http: Request) -> Any:
    too_large = ApiError(
        f"the body is over the limit of {MAX_BODY_BYTES:,} bytes", "body_too_large"
    )
    body = b"".join([part async for part in limited_body(http, MAX_BODY_BYTES, too_large)])
    # Counted before anything is built of them. Text with this many fits no model's context either.
    for what, count, limit in (
        ("commas", body.count(b","), MAX_ITEMS),
        ("opening brackets", body.count(b"[") + body.count(b"{"), MAX_CONTAINERS),
        ("colons", body.count(b":"), MAX_KEYS),
    ):
        if count > limit:
            raise ApiError(f"the body has over {limit:,} {what}", "body_too_large")
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None


async def read_body(http: Request, kind: type[B]) -> B:
    """A large one is checked in a thread, so that others' streams flow on."""
    return await asyncio.to_thread(kind.read, await read_json(http))


def strict_json(value: object) -> bytes:
    # All ASCII, since some readers of events break lines at U+2028 and the like.
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()


def json_response(value: object, status: int = 200) -> Response:
    return Response(strict_json(value), status, media_type="application/json")


def list_response(found: list[dict[str, Any]], limit: int) -> Response:
    """One page of OpenAI's. `found` goes on past the `limit` if there are more."""
    data = found[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    edges = {"first_id": first, "last_id": last, "has_more": len(found) > limit}
    return json_response({"object": "list", "data": data} | edges)


def is_anthropics(scope: Scope) -> bool:
    """Whether the request is for one of Anthropic's routes, or from one of its clients."""
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def error_response(error: InvalidJob, scope: Scope) -> Response:
    body = anthropic.error_body(error) if is_anthropics(scope) else error_body(error)
    response = json_response(body, status_of(error))
    if response.status_code in (429, 503):
        response.headers["Retry-After"] = str(error.retry_after)
    elif response.status_code == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def come_back_later() -> Response:
    """For an EventSource in mid-stream, which an error status would make give up for good."""
    return Response(RETRY, media_type=EventStream.media_type)


def event(data: object, id: str | None = None) -> bytes:
    """The id stands first, so that a reader that goes line by line has it with the data."""
    framed = format_sse_event(data_str=strict_json(data).decode())
    return f"id: {id}\n".encode() + framed if id else framed


def named_event(data: dict[str, Any]) -> bytes:
    return format_sse_event(data_str=strict_json(data).decode(), event=data["type"])


async def unless_left(receive: Receive, work: Awaitable[T]) -> T:
    """Await `work`. If the caller leaves first, cancel it and raise `ClientDisconnect`."""

    async def departure() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(departure())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        if working.cancel():
            await asyncio.wait([working])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


def quiet_departures(app: ASGIApp) -> ASGIApp:
    """A caller who leaves, or is cut off as the gateway stops, is no cause for a traceback."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def watched_send(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            await app(scope, receive, watched_send)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # Uvicorn's, when the time to finish has run out.
            if not begun:
                stopping = ApiError("the gateway is stopping", "gateway_stopping")
                await error_response(stopping, scope)(scope, receive, send)

    return call


class EventStream(Response):
    """Server-sent events. `events` is closed as soon as the caller leaves.

    The headers wait for the first event or heartbeat, so an error before that is an HTTP error. One
    that comes later is sent as the events that `failure_events` makes of it.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        events: AsyncGenerator[bytes],
        failure_events: Callable[[TokenspoolError], bytes] | None = None,
        heartbeat: bytes = COMMENT,
    ) -> None:
        self._events, self._failure_events, self._heartbeat = events, failure_events, heartbeat
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await unless_left(receive, self._send_events(send))
        await send({"type": "http.response.body"})

    async def _send_events(self, send: Send) -> None:
        begun, turn = False, asyncio.Lock()

        async def write(body: bytes) -> None:
            nonlocal begun
            async with turn:  # Or an event could overtake the headers of the first heartbeat.
                if not begun:
                    begun, headers = True, self.raw_headers
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                await send({"type": "http.response.body", "body": body, "more_body": True})

        async def heartbeat() -> None:
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                await write(self._heartbeat)

        beating = asyncio.create_task(heartbeat())
        try:
            async with aclosing(self._events) as events:
                async for body in events:
                    await write(body)
            await write(b"")  # A stream that has no events still needs its headers.
        except TokenspoolError as error:
            if not (begun and self._failure_events):
                raise
            await write(self._failure_events(error))
        finally:
            beating.cancel()
