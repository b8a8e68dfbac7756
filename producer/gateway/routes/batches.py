"""The routes under /v1/files and /v1/batches."""

import functools
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from tokenspool.producer.gateway.access import access_of
from tokenspool.producer.gateway.batches.feeder import Feeder
from tokenspool.producer.gateway.batches.parameters import (
    FilePage,
    NewBatch,
    Page,
    Upload,
    retention,
)
from tokenspool.producer.gateway.batches.records import File
from tokenspool.producer.gateway.batches.store import Kind, Store
from tokenspool.producer.gateway.transport import (
    json_response,
    limited_body,
    list_response,
    read_json,
)
from tokenspool.schemas.errors import ApiError, TokenspoolError

log = logging.getLogger(__name__)

_FORM_BYTES = 16 * 1024  # What an upload's body may hold besides its file.


def file_routes(feeder: Feeder) -> APIRouter:
    router = APIRouter(prefix="/v1/files")
    store, settings = functools.partial(_store_for, feeder), feeder.settings

    @router.post("")
    async def upload_file(http: Request) -> Response:
        limit = f"{settings.max_file_bytes:,} bytes (--max-file-bytes)"
        too_large = ApiError(f"the file is over {limit}; split it", "body_too_large", "file")
        async with _form(http, settings.max_file_bytes + _FORM_BYTES, too_large) as form:
            if not isinstance(sent := form.get("file"), UploadFile):
                raise ApiError.about(
                    "file", "must be a file, as curl sends with -F file=@batch.jsonl"
                )
            if (size := sent.size or 0) > settings.max_file_bytes:
                raise too_large
            given = Upload.read(_nested(form) | {"filename": sent.filename})
            seconds = retention(given.expires_after, settings.file_retention)
            file = await store(http).upload(
                sent.file, size, given.filename, seconds, settings.max_stored_bytes
            )
        return json_response(file.as_openai())

    @router.get("")
    async def list_files(http: Request) -> Response:
        page = FilePage.read(dict(http.query_params))
        return await _list(store(http), "file", page, page.purpose)

    @router.get("/{id}")
    async def get_file(id: str, http: Request) -> Response:
        return json_response((await store(http).file(id)).as_openai())

    @router.get("/{id}/content")
    async def download_file(id: str, http: Request) -> Response:
        file = await store(http).file(id)
        headers = {
            "Content-Length": str(file.bytes),
            # Whatever it holds, a browser must not take it for a page of ours.
            "Content-Disposition": f'attachment; filename="{file.id}.jsonl"',
            "X-Content-Type-Options": "nosniff",
        }
        return StreamingResponse(
            _content(feeder.store, file), 200, headers, "application/octet-stream"
        )

    @router.delete("/{id}")
    async def delete_file(id: str, http: Request) -> Response:
        await store(http).delete_file((await store(http).file(id)).id)
        return json_response({"id": id, "object": "file", "deleted": True})

    return router


def batch_routes(feeder: Feeder, reasoning: bool) -> APIRouter:
    """`reasoning` is the default for the lines of the batches that are created here."""
    router = APIRouter(prefix="/v1/batches")
    store, settings = functools.partial(_store_for, feeder), feeder.settings

    @router.post("")
    async def create_batch(http: Request) -> Response:
        given = NewBatch.read(await read_json(http))
        window = settings.batch_window
        if most := access_of(http).limits.max_jobs:  # The rest is for the tenant's other requests.
            window = min(window, max(most // 2, 1))
        limits = {"window": window, "max_lines": settings.max_batch_lines}
        kept = settings.file_retention
        batch = await store(http).create(
            given.fields() | limits | {"reasoning": int(reasoning)},
            given.lifetime,
            retention=kept,
            output_retention=retention(given.output_expires_after, kept),
        )
        feeder.wake()
        return json_response(batch.as_openai())

    @router.get("")
    async def list_batches(http: Request) -> Response:
        return await _list(store(http), "batch", Page.read(dict(http.query_params)))

    @router.get("/{id}")
    async def get_batch(id: str, http: Request) -> Response:
        return json_response((await store(http).batch(id)).as_openai())

    @router.post("/{id}/cancel")
    async def cancel_batch(id: str, http: Request) -> Response:
        batch = await store(http).cancel(id)
        if batch.status not in ("cancelling", "cancelled"):
            raise ApiError(f"the batch has ended already, as {batch.status}", "batch_ended")
        feeder.wake()
        return json_response(batch.as_openai())

    return router


def _store_for(feeder: Feeder, http: Request) -> Store:
    return feeder.store.seen_by(access_of(http))


@asynccontextmanager
async def _form(http: Request, limit: int, too_large: ApiError) -> AsyncIterator[FormData]:
    """Starlette keeps a large file on disk while it arrives."""
    if not http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError("send the file as multipart/form-data, with the fields file and purpose")
    body = limited_body(http, limit, too_large)
    try:
        form = await MultiPartParser(http.headers, body, max_files=1, max_fields=8).parse()
    except (MultiPartException, FormParserError) as error:  # Older Starlette passes on the second.
        raise ApiError(f"the form cannot be read: {error}") from None
    try:
        yield form
    finally:
        await form.close()


def _nested(form: FormData) -> dict[str, Any]:
    """The fields beside the file. A form spells one inside another as `expires_after[seconds]`."""
    fields: dict[str, Any] = {name: form[name] for name in form if name != "file"}
    inner = {
        name: fields.pop(f"expires_after[{name}]")
        for name in ("anchor", "seconds")
        if f"expires_after[{name}]" in fields
    }
    return fields | {"expires_after": inner} if inner else fields


async def _list(store: Store, kind: Kind, page: Page, purpose: str | None = None) -> Response:
    found: list[dict[str, Any]] = []
    async with aclosing(store.records(kind, page.after or None, page.order == "desc")) as records:
        async for record in records:
            shown = record.as_openai()
            if purpose in (None, shown.get("purpose")):
                found.append(shown)
            if len(found) > page.limit:
                break
    return list_response(found, page.limit)


async def _content(store: Store, file: File) -> AsyncGenerator[bytes]:
    try:
        async for part in store.content(file.id, file.bytes):
            yield part
    except TokenspoolError as error:
        # The headers have gone. Closing short of their length tells the caller that it is cut.
        log.warning("the download of %s was cut short: %s", file.id, error)
        raise ClientDisconnect from None
