"""The routes under /v1/responses."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field

from tokenspool.producer.gateway.access import access_of
from tokenspool.producer.gateway.answering import Framing, answer, results_of
from tokenspool.producer.gateway.batches.parameters import Page
from tokenspool.producer.gateway.failures import as_api_error
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.responses.background import Background
from tokenspool.producer.gateway.responses.store import ResponseStore
from tokenspool.producer.gateway.transport import (
    EventStream,
    json_response,
    list_response,
    named_event,
    read_body,
)
from tokenspool.producer.openai.request import Translation
from tokenspool.producer.openai.responses.builder import ResponseBuilder, error_event
from tokenspool.producer.openai.responses.items import Item, read_items
from tokenspool.producer.openai.responses.request import ResponsesRequest
from tokenspool.schemas.errors import ApiError, TokenspoolError
from tokenspool.schemas.faults import Body

_FRAMING = Framing(named_event)


class Retrieval(Body):
    model_config = ConfigDict(extra="ignore")  # Proxies and clients add their own to a URL.

    stream: bool = False
    starting_after: int = Field(default=-1, ge=-1, description="The last sequence number read.")


def response_routes(
    queue: QueueClient, background: Background, defaults: Mapping[str, Any]
) -> APIRouter:
    router = APIRouter(prefix="/v1/responses")

    def store_for(http: Request) -> ResponseStore:
        return background.store.seen_by(access_of(http))

    async def stored(id: str, http: Request) -> dict[str, Any]:
        """Each route that takes an id asks this first, since `background` sees every response."""
        return (await store_for(http).get(id)).response

    async def translated(body: ResponsesRequest, http: Request) -> tuple[Translation, list[Item]]:
        """The request's job, and its own input."""
        store = store_for(http)
        input = await store.resolved(await asyncio.to_thread(read_items, body.input))
        previous = body.previous_response_id
        history = [] if previous is None else await store.history(previous)
        return await asyncio.to_thread(body.translate_items, history + input, defaults), input

    @router.post("")
    async def create_response(http: Request) -> Response:
        body = await read_body(http, ResponsesRequest)
        request, input = await translated(body, http)
        request = access_of(http).admit(request)
        builder = ResponseBuilder.for_request(request)
        if body.store:
            await store_for(http).check_room()
        if body.background:
            target = await queue.require(request.model, access_of(http))
            await background.start(request.sent_to(target), builder.opening, input)
            opening = builder.opening
            return _stream(background, opening, -1) if body.stream else json_response(opening)

        async def keep() -> None:
            await background.patient_store.add(
                builder.response(), input, request.options.get("tenant")
            )

        return await answer(http, queue, request, builder, _FRAMING, keep if body.store else None)

    @router.post("/input_tokens")
    async def count_input_tokens(http: Request) -> Response:
        request, _ = await translated(await read_body(http, ResponsesRequest), http)
        [result] = await results_of(http, queue, request.only_tokenizing())
        count = {"object": "response.input_tokens", "input_tokens": result.prompt_tokens}
        return json_response(count)

    @router.get("/{id}")
    async def get_response(id: str, http: Request) -> Response:
        asked = Retrieval.read(dict(http.query_params))
        response = await stored(id, http)
        if not asked.stream:
            return json_response(await background.retrieve(id))
        return _stream(background, _in_background(response, "streamed again"), asked.starting_after)

    @router.post("/{id}/cancel")
    async def cancel_response(id: str, http: Request) -> Response:
        _in_background(await stored(id, http), "cancelled")
        await queue.client.job(id).cancel()
        return json_response(await background.retrieve(id))

    @router.delete("/{id}")
    async def delete_response(id: str, http: Request) -> Response:
        await stored(id, http)
        await background.delete(id)
        return json_response({"id": id, "object": "response", "deleted": True})

    @router.get("/{id}/input_items")
    async def list_input_items(id: str, http: Request) -> Response:
        page = Page.read(dict(http.query_params))
        items = (await store_for(http).input(id))[:: 1 if page.order == "asc" else -1]
        ids = [item["id"] for item in items]
        if page.after and page.after not in ids:
            raise ApiError.about("after", "names none of this response's input items")
        return list_response(
            items[ids.index(page.after) + 1 :] if page.after else items, page.limit
        )

    return router


def _in_background(response: dict[str, Any], verb: str) -> dict[str, Any]:
    if not response["background"]:
        raise ApiError(f'only a response that was made with "background": true can be {verb}')
    return response


def _stream(background: Background, response: dict[str, Any], after: int) -> EventStream:
    """A caller who leaves it does not cancel the job."""

    async def events() -> AsyncGenerator[bytes]:
        nonlocal after
        async with aclosing(background.events(response, after)) as batches:
            async for batch in batches:
                after = batch[-1]["sequence_number"]
                yield _FRAMING(batch)

    def failure_events(error: TokenspoolError) -> bytes:
        # It takes no number of its own, or a reader that went on after it would skip an event.
        return named_event(error_event(as_api_error(error), after))

    return EventStream(events(), failure_events)
