"""Calling store.lua. Durations are seconds here, and milliseconds there."""

import asyncio
import json
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from tokenspool.producer.client.wire.link import Link
from tokenspool.producer.gateway.access import Access
from tokenspool.producer.gateway.batches.headroom import STORAGE_SHARE, free_bytes
from tokenspool.producer.gateway.scripts import Script
from tokenspool.producer.gateway.settings import GatewaySettings
from tokenspool.producer.openai.responses.items import Item, item_id, read_items, response_of
from tokenspool.schemas.codec import encode_chunk
from tokenspool.schemas.errors import ApiError
from tokenspool.schemas.job import MAX_JOB_BYTES
from tokenspool.schemas.ledger import keys

NOTIFY = "tokenspool-responses"  # The name under which background jobs tell of their end.
MAX_HISTORY_BYTES = MAX_JOB_BYTES

_NOTICES = keys.done_key(NOTIFY)
_SCRIPT = Script(Path(__file__).with_suffix(".lua"), adding=("size",))
_GONE = "never stored, deleted, or past its retention"


class Stored(NamedTuple):
    response: dict[str, Any]  # As it opened, until it has ended.
    has_ended: bool


class ResponseStore:
    def __init__(
        self, link: Link, settings: GatewaySettings, only_tenant: str | None = None
    ) -> None:
        self.link, self._settings, self._only_tenant = link, settings, only_tenant
        self._retention, self._max_bytes = settings.response_retention, settings.max_response_bytes

    def seen_by(self, access: Access) -> "ResponseStore":
        """It finds only what the caller may see."""
        return ResponseStore(self.link, self._settings, access.owner)

    async def check_room(self) -> None:
        """Before a job runs. Once it has, its response is never refused."""
        size, free = await asyncio.gather(self._call("size"), free_bytes(self.link))
        if size >= self._max_bytes:
            limit = f"{self._max_bytes:,} (--max-response-bytes)"
            taken = "all the room" if self._only_tenant else f"{size:,} bytes"
            cause = f"stored responses take {taken}, and the limit is {limit}"
        elif free <= 0:
            cause = f"Redis is at {STORAGE_SHARE:.0%} of its maxmemory, and the rest is for jobs"
        else:
            return
        raise ApiError(
            f'{cause}; send "store": false, or delete some responses', "storage_full", "store"
        )

    async def add(self, response: dict[str, Any], input: list[Item], tenant: str | None) -> None:
        """Either one that has ended, or a background one whose job is about to be submitted."""
        id, background = response["id"], response["background"]
        named = [each | {"id": item_id(id, each["type"], f"in{i}")} for i, each in enumerate(input)]
        fields = {
            "input": _packed(named),
            "previous": response["previous_response_id"],
            "tenant": tenant,
        }
        fields |= {"response": _packed(response)} if background else _ending(response)
        await self._write("add", id, fields, notices=_NOTICES if background else None)

    async def finish(self, response: dict[str, Any], chunks: list[dict[str, Any]]) -> None:
        fields = _ending(response) | {"chunks": encode_chunk({"chunks": chunks})}
        await self._write("finish", response["id"], fields)

    async def get(self, id: str) -> Stored:
        response, output = await self._fields(id, "response", "output")
        return Stored(json.loads(response), output is not False)

    async def chunks(self, id: str) -> list[dict[str, Any]] | None:
        """Those of a background response, if it has ended."""
        [packed] = await self._fields(id, "chunks")
        return msgpack.unpackb(packed)["chunks"] if packed else None

    async def input(self, id: str) -> list[Item]:
        items: list[Item] = json.loads(*await self._fields(id, "input"))
        return items

    async def delete(self, id: str) -> None:
        if not await self._call("delete", id=id):
            raise _not_found(id)

    async def history(self, id: str) -> list[Item]:
        """The whole conversation that ends with this response. It is never shortened in silence."""
        outcome, found = await self._call("history", id=id, max_bytes=MAX_HISTORY_BYTES)
        field = "previous_response_id"
        if outcome == b"whole":
            return [item for part in reversed(found) for item in json.loads(part)]
        if outcome == b"too_long":
            raise _too_long(field)
        if outcome == b"unfinished":
            raise ApiError.about(field, "names a response that has not ended; wait, or cancel it")
        which = "previous response" if found.decode() == id else "earlier response"
        message = f"the {which} {found.decode()!r:.100} is not found: {_GONE}"
        raise ApiError(message, "previous_response_not_found", field)

    async def resolved(self, items: list[Item]) -> list[Item]:
        """Each reference is replaced by the item that it names, from a stored response's output."""
        known: dict[str, Item] = {}
        room, read = MAX_HISTORY_BYTES, set[str]()
        for id in (each["id"] for each in items if each["type"] == "item_reference"):
            if (response_id := response_of(id)) and response_id not in read:
                read.add(response_id)
                [output] = await self._call("get", id=response_id, fields=["output"]) or [None]
                if (room := room - len(output or b"")) < 0:
                    raise _too_long("input")
                known |= {each["id"]: each for each in json.loads(output or b"[]")}
            if id not in known:
                message = f"there is no output item {id!r:.100}: {_GONE}"
                raise ApiError(message, "item_not_found", "input")
        try:
            return [known.pop(i["id"]) if i["type"] == "item_reference" else i for i in items]
        except KeyError as error:  # Or a small request could stand for gigabytes.
            raise ApiError.about("input", f"refers to the item {error} twice") from None

    async def ended(self, count: int) -> list[tuple[bytes, str]]:
        """Background jobs that have ended: the notice of each, and its id."""
        entries = await self._call("ended", notices=_NOTICES, count=count)
        return [(notice, id.decode()) for notice, (_, id, *_) in entries]

    async def dismiss(self, notice: bytes) -> None:
        await self.link.call(("XDEL", _NOTICES, notice))

    async def _fields(self, id: str, *names: str) -> list[Any]:
        """False stands for a field that it does not have."""
        values: list[Any] = await self._call("get", id=id, fields=names)
        if not values:
            raise _not_found(id)
        return values

    async def _write(self, function: str, id: str, fields: dict[str, Any], **more: Any) -> None:
        await self._call(function, id=id, fields=fields, retention=self._retention * 1000, **more)

    async def _call(self, function: str, **request: Any) -> Any:
        request["only_tenant"] = self._only_tenant
        return msgpack.unpackb(await _SCRIPT.call(self.link, function, request), raw=True)


def _ending(response: dict[str, Any]) -> dict[str, bytes]:
    """The output is kept by itself too, without its logprobs, for later turns to read."""
    pairs = zip(response["output"], read_items(response["output"]), strict=True)
    output = [plain | {"id": item["id"]} for item, plain in pairs]
    return {"response": _packed(response), "output": _packed(output)}


def _packed(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _not_found(id: str) -> ApiError:
    return ApiError(f"there is no response {id!r:.100}: {_GONE}", "response_not_found")


def _too_long(field: str) -> ApiError:
    message = f"the stored conversation is over {MAX_HISTORY_BYTES:,} bytes; start a shorter one"
    return ApiError(message, "prompt_too_long", field)
