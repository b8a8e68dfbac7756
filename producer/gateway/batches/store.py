"""Calling store.lua. Durations are seconds here, and milliseconds there."""

import json
from collections.abc import AsyncGenerator, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import msgpack

from tokenspool.producer.client.wire.link import Link
from tokenspool.producer.gateway.access import Access
from tokenspool.producer.gateway.batches.records import BatchRecord, File, new_id
from tokenspool.producer.gateway.scripts import Script
from tokenspool.schemas import ledger
from tokenspool.schemas.errors import ApiError
from tokenspool.schemas.ledger import keys

PART_BYTES = 256 * 1024
_LISTED_AT_ONCE = 200  # Redis serves nobody else meanwhile.

Kind = Literal["file", "batch"]

_SCRIPT = Script(
    Path(__file__).with_suffix(".lua"), adding=("begin_upload", "upload_part", "create")
)


class LineAnswer(NamedTuple):
    """What is written for one line of a batch."""

    line: int  # Counted from 0, and without blank lines.
    file: Literal["output", "error"]
    text: bytes
    counts: dict[str, int]  # To add to the batch's fields of these names.


class Store:
    def __init__(self, link: Link, access: Access | None = None) -> None:
        self.link, self._access = link, access or Access()

    def seen_by(self, access: Access) -> "Store":
        """What it makes is the caller's tenant's, and it finds only what the caller may see."""
        return Store(self.link, access)

    # Files

    async def upload(
        self, source: IO[bytes], size: int, filename: str, retention: int, max_stored_bytes: int
    ) -> File:
        id = new_id("file-")
        fields: dict[str, Any] = {"id": id, "filename": filename, "purpose": "batch", "bytes": size}
        fields["tenant"] = self._access.tenant
        stored = await self._call("begin_upload", **fields, max_stored_bytes=max_stored_bytes)
        if stored is not False:
            others = f"{stored:,} bytes" if self._access.admin else "most of the room"
            raise ApiError(
                f"files take {others}, and this one of {size:,} would pass the limit of "
                f"{max_stored_bytes:,} (--max-stored-bytes); delete some by DELETE /v1/files/<id>",
                "storage_full",
                "file",
            )
        for offset in range(0, max(size, 1), PART_BYTES):
            part = source.read(PART_BYTES)
            record = await self._call(
                "upload_part", id=id, offset=offset, part=part, retention=retention * 1000
            )
            if not record:
                raise ApiError("Redis lost a part of the file; send it again", "redis_unavailable")
        return File(**record)

    async def file(self, id: str) -> File:
        return File(**_found("file", id, await self._call("get", kind="file", id=id)))

    async def content(self, id: str, size: int) -> AsyncGenerator[bytes]:
        """A file's `size` bytes, in parts."""
        index = 0
        while size > 0:
            part = await self.link.call(("LINDEX", f"{keys.PREFIX}content:{id}", index))
            yield _found("file", id, part)
            index, size = index + 1, size - len(part)

    async def delete_file(self, id: str) -> None:
        await self._call("delete_file", id=id)

    async def records(
        self, kind: Kind, after: str | None, descending: bool
    ) -> AsyncGenerator[File | BatchRecord]:
        while True:
            records, after = await self._call(
                "list", kind=kind, after=after, descending=descending, count=_LISTED_AT_ONCE
            )
            for record in records:
                yield File(**record) if kind == "file" else BatchRecord(**record)
            if not after:
                return

    # Batches

    async def create(
        self, fields: dict[str, Any], lifetime: int, retention: int, output_retention: int
    ) -> BatchRecord:
        """`fields` are those of `BatchRecord` that the caller and the settings decide."""
        models = self._access.limits.models
        batch = fields | {
            "tenant": self._access.tenant,
            "allowed_models": models and json.dumps(models),
            "id": new_id("batch_"),
            "metadata": json.dumps(fields["metadata"]),
            "retention": retention * 1000,
            "output_retention": output_retention * 1000,
        }
        record = await self._call("create", batch=batch, lifetime=lifetime * 1000)
        return BatchRecord(**_found("file", fields["input_file_id"], record))

    async def batch(self, id: str) -> BatchRecord:
        return BatchRecord(**_found("batch", id, await self._call("get", kind="batch", id=id)))

    async def cancel(self, id: str) -> BatchRecord:
        return BatchRecord(**_found("batch", id, await self._call("cancel", id=id)))

    # Feeding

    async def renew(self, owner: str, ids: Iterable[str], room: int) -> list[BatchRecord]:
        records = await self._call("renew", owner=owner, ids=[*ids], room=room)
        return [BatchRecord(**record) for record in records]

    async def hand_back(self, owner: str, ids: Iterable[str]) -> None:
        await self._call("hand_back", owner=owner, ids=[*ids])

    async def start(self, id: str, total: int, models: Iterable[str]) -> BatchRecord | None:
        """None if the batch has ended meanwhile."""
        record = await self._call("start", id=id, total=total, models=json.dumps(sorted(models)))
        return BatchRecord(**record) if record else None

    async def answered(self, id: str) -> bytes:
        """A bit for each line, from the first byte's highest. Those past the end are 0."""
        bits: bytes | None = await self.link.call(("GET", f"{keys.PREFIX}answered:{id}"))
        return bits or b""

    async def record(self, id: str, answers: Sequence[LineAnswer], job_ids: Iterable[str]) -> None:
        """The lines' jobs are released in the same write, so a killed gateway leaves none."""
        releases = [ledger.call("release", job_id) for job_id in job_ids]
        await self._call("record", *releases, id=id, answers=answers)

    async def explain(self, id: str, errors: list[dict[str, Any]] | None) -> None:
        await self._call("explain", id=id, errors=errors and json.dumps(errors))

    async def finish(self, id: str, errors: list[dict[str, Any]] | None = None) -> None:
        file_ids = {"output": new_id("file-"), "error": new_id("file-")}
        await self._call("finish", id=id, file_ids=file_ids, errors=errors and json.dumps(errors))

    async def _call(self, function: str, *followed_by: ledger.Call, **request: Any) -> Any:
        request["only_tenant"] = self._access.owner
        return msgpack.unpackb(await _SCRIPT.call(self.link, function, request, *followed_by))


def _found(kind: Kind, id: str, value: Any) -> Any:
    if not value:
        message = f"there is no {kind} {id!r:.100}: never made, deleted, or past its retention"
        raise ApiError(message, f"{kind}_not_found")
    return value
