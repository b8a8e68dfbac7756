"""A job's chunks as a response, and as the events that stream it.

Both depend on nothing but the response's opening and the chunks. So every gateway makes the same
events of a background response, with the same sequence numbers.
"""

import re
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Self

from tokenspool.producer.client.blocks import Block, Blocks, Change
from tokenspool.producer.openai.errors import error_body, raise_if_failed
from tokenspool.producer.openai.logprobs import text_logprobs
from tokenspool.producer.openai.request import Translation
from tokenspool.producer.openai.responses import items
from tokenspool.producer.openai.responses.items import Item
from tokenspool.producer.openai.responses.tools import functions_in, qualified
from tokenspool.schemas.chunk import Chunk, Failure, Result
from tokenspool.schemas.errors import InvalidJob

Event = dict[str, Any]

_STATUSES = {"stop": "completed", "cancelled": "cancelled", "error": "failed"}
_ITEM_TYPES = {"reasoning": "reasoning", "text": "message", "call": "function_call"}
_STREAMED_AS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
# A word, or any other character, once what follows shows that it can grow no longer.
_WORD = re.compile(r"\s{0,15}+(?>[A-Za-z0-9]{1,16}|.)(?=.)", re.DOTALL)


class ResponseBuilder:
    """Use either `body`, or `events` and then `last_events`.

    A failed job raises `ApiError`. But that of a background response makes a failed response.
    """

    def __init__(self, response: dict[str, Any]) -> None:
        """It builds `response` afresh, whatever output that has had."""
        self.id: str = response["id"]
        self._background = response["background"]
        not_yet = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        status = "queued" if self._background else "in_progress"
        self.opening: dict[str, Any] = response | not_yet | {"status": status, "output": []}
        self._functions = {
            qualified(function["name"], namespace): (function["name"], namespace)
            for function, namespace in functions_in(response["tools"])
        }
        self._blocks = Blocks()
        self._first: Chunk | Result | None = None
        self._last: Chunk | Result | None = None
        self._ended_at = 0.0
        self._sequence_number = -1
        self._logprobs: defaultdict[int, list[Item]] = defaultdict(list)  # By block.
        # What the open block has gained since its last delta.
        self._unsent_text = ""
        self._unsent_logprobs: list[Item] = []

    @classmethod
    def for_request(cls, request: Translation) -> Self:
        new = {"id": f"resp_{uuid.uuid4().hex}", "object": "response"}
        facts = {"created_at": int(time.time()), "service_tier": request.service_tier}
        return cls(new | facts | request.echo)

    def body(self, results: Sequence[Chunk | Result]) -> dict[str, Any]:
        """The response, given its job's result or its chunks so far."""
        for output in results:
            for _ in self.events(0, output):
                pass
        return self.response()

    def response(self) -> dict[str, Any]:
        response = self.opening | {"output": [*map(self._item, self._blocks.all)]}
        if not (self._first and self._last):
            return response | {"status": "in_progress"} if self._first else response
        status = _STATUSES.get(self._last.finish_reason or "", "incomplete")
        response |= {"status": status, "usage": usage([self._first], self._last)}
        if failure := self._last.error:
            error = error_body(InvalidJob(failure.message, failure.code))["error"]
            response["error"] = {"code": error["code"], "message": error["message"]}
        elif status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        elif status == "completed":
            response["completed_at"] = int(self._ended_at)
        return response

    def first_events(self) -> Iterator[Event]:
        """`events` begins with these, unless they have been taken already."""
        if self._sequence_number < 0:
            yield self._event("created", response=self.opening)
            if self._background:
                yield self._event("queued", response=self.opening)

    def events(self, index: int, chunk: Chunk | Result) -> Iterator[Event]:
        if not self._background:
            raise_if_failed(chunk)
        yield from self._read(chunk)

    def last_events(self) -> Iterator[Event]:
        response = self.response()
        # There is no event for a cancelled one, and a stream must not end without saying so.
        kind = "incomplete" if response["status"] == "cancelled" else response["status"]
        yield self._event(kind, response=response)

    def failure_events(self, error: InvalidJob) -> Iterator[Event]:
        yield from self._read(failed_chunk(error))
        yield from self.last_events()

    def _read(self, chunk: Chunk | Result) -> Iterator[Event]:
        yield from self.first_events()
        if not self._first:
            self._first = chunk
            if chunk.prompt_tokens is not None:  # Otherwise the job has ended without starting.
                yield self._event("in_progress", response=self.opening | {"status": "in_progress"})
        if chunk.finish_reason:
            self._last, self._ended_at = chunk, time.time()
            if chunk.timings:  # A background response may be read long after its end.
                self._ended_at = self.opening["created_at"] + chunk.timings.total
        for change in self._blocks.read(chunk):
            if change.kind == "start":
                yield from self._start(change.block)
            elif change.kind == "delta":
                yield from self._grow(change, chunk)
            else:
                yield from self._stop(change.block)

    def _start(self, block: Block) -> Iterator[Event]:
        item: Item = self._item(block) | ({} if block.kind == "call" else {"content": []})
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._event("content_part.added", block, part=self._part(block))

    def _grow(self, change: Change, chunk: Chunk | Result) -> Iterator[Event]:
        """A background response's text goes a word at a time, and not a chunk at a time.

        Chunks that Redis has lost are made again, and may be cut in other places. A sequence number
        must stand for the same text even then. A call's deltas are by token, and so do already.
        """
        _, block, text = change
        if block.kind == "text":
            logprobs = text_logprobs(chunk, text)
            self._logprobs[block.index] += logprobs
            self._unsent_logprobs += logprobs
        if not self._background or block.kind == "call":
            yield self._delta(block, text)
            return
        text, at = self._unsent_text + text, 0
        while word := _WORD.match(text, at):
            yield self._delta(block, word[0])
            at = word.end()
        self._unsent_text = text[at:]

    def _delta(self, block: Block, text: str) -> Event:
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        scores = {"logprobs": logprobs} if block.kind == "text" else {}
        return self._event(f"{_STREAMED_AS[block.kind]}.delta", block, delta=text, **scores)

    def _stop(self, block: Block) -> Iterator[Event]:
        if self._unsent_text:
            yield self._delta(block, self._unsent_text)
            self._unsent_text = ""
        item, done = self._item(block), f"{_STREAMED_AS[block.kind]}.done"
        if block.kind != "call":
            [part] = item["content"]
            scores = {"logprobs": part["logprobs"]} if block.kind == "text" else {}
            yield self._event(done, block, text=block.text, **scores)
            yield self._event("content_part.done", block, part=part)
        elif block.status == "completed":
            yield self._event(done, block, arguments=block.text)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _item(self, block: Block) -> Item:
        if block.kind == "call":
            name, namespace = self._functions[block.name]
            item = items.function_call(block.call_id, name, namespace, block.text, block.status)
        elif block.kind == "text":
            item = items.message("assistant", [self._part(block)], block.status)
        else:
            item = items.reasoning([self._part(block)], block.status)
        return {"id": self._item_id(block)} | item

    def _part(self, block: Block) -> Item:
        if block.kind == "text":
            return items.output_text(block.text, self._logprobs[block.index])
        return items.reasoning_text(block.text)

    def _item_id(self, block: Block) -> str:
        return items.item_id(self.id, _ITEM_TYPES[block.kind], block.index)

    def _event(self, kind: str, block: Block | None = None, **keys: Any) -> Event:
        self._sequence_number += 1
        event = {"type": f"response.{kind}", "sequence_number": self._sequence_number}
        if block:
            event |= {"item_id": self._item_id(block), "output_index": block.index}
            event |= {} if block.kind == "call" else {"content_index": 0}
        return event | keys


def failed_chunk(error: InvalidJob) -> Chunk:
    """The last chunk that a job would have had, if this error had been its own."""
    return Chunk(finish_reason="error", error=Failure(code=error.code, message=str(error)))


def usage(prompts: Sequence[Chunk | Result], ending: Chunk | Result) -> dict[str, Any]:
    """`prompts` are the first chunks of a request's jobs. `ending` tells what was generated."""
    input_tokens = sum(each.prompt_tokens or 0 for each in prompts)
    cached_tokens = sum(each.cached_tokens or 0 for each in prompts)
    output_tokens = ending.completion_tokens or 0
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens or 0},
        "total_tokens": input_tokens + output_tokens,
    }


def error_event(error: InvalidJob, sequence_number: int) -> Event:
    """The stream has failed, and the response has not. OpenAI's types have the error's keys in the
    event itself, while its clients and Open Responses look for them under `error`."""
    body = error_body(error)
    return {**body["error"], **body, "type": "error", "sequence_number": sequence_number}
