"""The one path of every request whose jobs last only as long as it does: submit, wait, clean up."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, Protocol

from fastapi import Request, Response

from tokenspool.producer.client.async_client import AsyncHandle, new_id
from tokenspool.producer.gateway.access import access_of
from tokenspool.producer.gateway.failures import as_api_error
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.transport import COMMENT, EventStream, json_response, unless_left
from tokenspool.producer.openai.errors import raise_if_failed
from tokenspool.producer.openai.request import Translation
from tokenspool.schemas.chunk import Chunk, Result
from tokenspool.schemas.errors import InvalidJob, TokenspoolError

Event = dict[str, Any]


class Builder(Protocol):
    """Makes one API's answer, either whole or as events."""

    id: str

    def body(self, results: Sequence[Result]) -> dict[str, Any]: ...

    def events(self, index: int, chunk: Chunk) -> Iterable[Event]:
        """What the next chunk of the request's job `index` adds."""

    def last_events(self) -> Iterable[Event]: ...

    def failure_events(self, error: InvalidJob) -> Iterable[Event]:
        """In place of the last ones, if it is too late for an HTTP error."""


class Framing(NamedTuple):
    """How an API writes its server-sent events."""

    frame: Callable[[Event], bytes]
    end: bytes = b""
    heartbeat: bytes = COMMENT

    def __call__(self, events: Iterable[Event]) -> bytes:
        return b"".join(map(self.frame, events))


async def answer(
    http: Request,
    queue: QueueClient,
    request: Translation,
    builder: Builder,
    framing: Framing,
    keep: Callable[[], Awaitable[None]] | None = None,
) -> Response:
    """`keep` is awaited once the builder has had all the output, before the caller has the end."""
    if not request.stream:
        results = await results_of(http, queue, request, builder.id)
        # A large answer is built in a thread, so that others' streams flow on.
        response = await asyncio.to_thread(lambda: json_response(builder.body(results)))
        if keep:
            await keep()
        return response

    async def events() -> AsyncGenerator[bytes]:
        async with (
            queue.submitted(admitted, builder.id) as handles,
            aclosing(_interleaved(handles)) as chunks,
        ):
            async for index, chunk in chunks:
                if framed := framing(builder.events(index, chunk)):
                    yield framed
        if keep:
            await keep()
        yield framing(builder.last_events()) + framing.end

    def failure_events(error: TokenspoolError) -> bytes:
        return framing(builder.failure_events(as_api_error(error))) + framing.end

    admitted = await _admitted(http, queue, request)
    return EventStream(events(), failure_events, framing.heartbeat)


async def results_of(
    http: Request, queue: QueueClient, request: Translation[Any], id: str | None = None
) -> list[Result]:
    """In the order of the request's jobs. Raises if one fails, or if the caller leaves."""
    async with queue.submitted(await _admitted(http, queue, request), id or new_id()) as handles:
        results = await unless_left(http.receive, _results(handles))
    for result in results:
        raise_if_failed(result)
    return results


async def _admitted(
    http: Request, queue: QueueClient, request: Translation[Any]
) -> Translation[Any]:
    target = await queue.require(request.model, access := access_of(http))
    return access.admit(request.sent_to(target))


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
