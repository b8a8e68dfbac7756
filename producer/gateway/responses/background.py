"""Background responses. Each is a job under the response's own id, so it needs no gateway to run.

Until the job ends, any gateway builds the response from the job's chunks. The first that sees the
end stores the response with those chunks, and releases the job.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, Self

from tokenspool.producer.client.wire.link import Link
from tokenspool.producer.gateway.queue_client import READER_TIMEOUT, REQUEST_TIMEOUT, QueueClient
from tokenspool.producer.gateway.responses.store import NOTIFY, ResponseStore
from tokenspool.producer.gateway.settings import GatewaySettings
from tokenspool.producer.openai.request import Translation
from tokenspool.producer.openai.responses.builder import Event, ResponseBuilder, failed_chunk
from tokenspool.producer.openai.responses.items import Item
from tokenspool.schemas.chunk import Chunk
from tokenspool.schemas.errors import ApiError, OutputChanged, TokenspoolError, UnknownJob

log = logging.getLogger(__name__)

TICK = 1.0  # Seconds between two looks for jobs that have ended with nobody reading them.
_AT_ONCE = 64
_LOST = failed_chunk(ApiError("Redis lost the response's job; send the request again", "job_lost"))


class Background:
    """While it is entered, it stores the responses that end.

    `store` is for new requests, which hear of an outage at once. `patient_store` rides one out.
    """

    def __init__(self, url: str, queue: QueueClient, settings: GatewaySettings) -> None:
        self.store = ResponseStore(Link(url, REQUEST_TIMEOUT), settings)
        self.patient_store = ResponseStore(Link(url, READER_TIMEOUT), settings)
        self._queue = queue

    async def __aenter__(self) -> Self:
        self._ticking = asyncio.create_task(self._tick_for_ever())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._ticking.cancel()
        await asyncio.wait([self._ticking])
        await self.store.link.close()
        await self.patient_store.link.close()

    async def start(self, request: Translation, opening: dict[str, Any], input: list[Item]) -> None:
        """The response is stored first, so that no job runs that nobody could find."""
        id, [job] = opening["id"], request.jobs
        options: dict[str, Any] = {**request.options, "notify": NOTIFY}
        await self.store.add(opening, input, options.get("tenant"))
        try:
            await self._queue.client.submit(job, id=id, model=request.model, **options)
        except TokenspoolError:
            with suppress(TokenspoolError):
                await self.delete(id)
            raise

    async def delete(self, id: str) -> None:
        """Any stored response. If its job still runs, that is cancelled."""
        await self.store.delete(id)
        await self._queue.discard(id)

    async def retrieve(self, id: str, store: ResponseStore | None = None) -> dict[str, Any]:
        """Any stored response, as it now stands."""
        store = store or self.store
        opening, has_ended = await store.get(id)
        if has_ended:
            return opening
        try:
            status, entries = await store.link.look(id, 0)
            chunks = [chunk for _, chunk in entries]
        except UnknownJob:  # Unless another gateway has just stored the ending, Redis has lost it.
            status, chunks = "done", [_LOST.model_dump()]
        response = await asyncio.to_thread(_built, opening, chunks)
        if status != "done":
            waits = status == "queued"
            return response if waits or response["usage"] else response | {"status": "in_progress"}
        await store.finish(response, chunks)
        await store.link.about("release", id)
        return (await store.get(id)).response

    async def events(self, response: dict[str, Any], after: int) -> AsyncGenerator[list[Event]]:
        """A background response's events after this sequence number, each once, as they come."""
        async with aclosing(self._all_events(response)) as batches:
            async for batch in batches:
                if new := [event for event in batch if event["sequence_number"] > after]:
                    after = new[-1]["sequence_number"]
                    yield new
        # A reader may be ahead of a response whose output Redis has lost, and must be told so.
        if batch[-1]["sequence_number"] < after:
            message = f"the response has no event {after}, as when Redis has lost writes"
            raise ApiError(f"{message}; read it again from its start", "output_changed")

    async def _all_events(self, response: dict[str, Any]) -> AsyncGenerator[list[Event]]:
        """If the job is released meanwhile, they begin again, from the stored chunks."""
        builder, store = ResponseBuilder(response), self.patient_store
        yield [*builder.first_events()]
        try:
            async with aclosing(self._queue.reader.job(builder.id).stream()) as chunks:
                async for chunk in chunks:
                    yield [*builder.events(0, chunk)]
        except OutputChanged as error:
            raise ApiError(str(error), "output_changed") from None
        except UnknownJob:
            was_read = False
        else:
            was_read = True
        # Whoever hears of the end may go on from this response at once, so it is stored by then.
        await self.retrieve(builder.id, store)
        if not was_read:
            builder = ResponseBuilder(response)
            for stored in await store.chunks(builder.id) or ():
                yield [*builder.events(0, Chunk.model_validate(stored))]
                await asyncio.sleep(0)  # Others' streams flow on.
        yield [*builder.last_events()]

    async def _tick_for_ever(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            with suppress(TokenspoolError):  # Requests and the health check report it.
                while ended := await self.store.ended(_AT_ONCE):
                    for notice, id in ended:
                        await self._store_ending(id)
                        await self.store.dismiss(notice)

    async def _store_ending(self, id: str) -> None:
        try:
            with suppress(ApiError):  # The response has been deleted.
                await self.retrieve(id)
            await self.store.link.about("release", id)
        except TokenspoolError:
            raise
        except Exception:  # Its job is kept, and the responses behind it are not held up.
            log.exception("%s cannot be stored", id)


def _built(opening: dict[str, Any], chunks: list[dict[str, Any]]) -> dict[str, Any]:
    return ResponseBuilder(opening).body([*map(Chunk.model_validate, chunks)])
