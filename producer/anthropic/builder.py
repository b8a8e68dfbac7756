"""A job's result as one of Anthropic's messages, or its chunks as the events that stream one."""

import hashlib
import json
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from tokenspool.producer.anthropic.errors import error_body
from tokenspool.producer.client.blocks import Block, Blocks
from tokenspool.producer.openai.errors import raise_if_failed
from tokenspool.producer.openai.request import Translation
from tokenspool.schemas.chunk import Chunk, Result, ToolCall
from tokenspool.schemas.errors import ApiError, InvalidJob
from tokenspool.schemas.faults import finite_float

Event = dict[str, Any]

# For each kind of block, the type of its deltas and their key.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageBuilder:
    """Use either `body`, or `events` and then `last_events`. A failed job raises `ApiError`."""

    def __init__(self, request: Translation) -> None:
        self.id = f"msg_{uuid.uuid4().hex}"
        self._model, [self._job] = request.model, request.jobs
        self._shows_thinking = bool(request.thinking_keys)
        self._blocks = Blocks(self._shows_thinking)
        self._first = self._last = Chunk()

    def body(self, results: Sequence[Result]) -> dict[str, Any]:
        """A call that is cut off stays text, since an `input` has no way to say that it is."""
        [result] = results
        raise_if_failed(result)
        content = []
        if self._shows_thinking and (thought := result.reasoning):
            content.append({"type": "thinking", "thinking": thought, "signature": _sign(thought)})
        if result.text:
            content.append({"type": "text", "text": result.text})
        content += [_tool_use(call.id, call.name, _input(call)) for call in result.tool_calls or ()]
        ending = self._ending(result, called=bool(result.tool_calls))
        return self._message(content, _usage(result, result)) | ending

    def events(self, index: int, chunk: Chunk) -> Iterator[Event]:
        raise_if_failed(chunk)
        self._last = chunk
        if chunk.prompt_tokens is not None:
            self._first = chunk
            yield {"type": "message_start", "message": self._message([], _usage(chunk, Chunk()))}
        for kind, block, text in self._blocks.read(chunk):
            if kind == "start":
                yield _about(block, "start", content_block=_empty(block))
            elif kind == "delta":
                type, key = _DELTAS[block.kind]
                yield _about(block, "delta", delta={"type": type, key: text})
            else:
                yield from self._stop(block, chunk)

    def last_events(self) -> Iterator[Event]:
        called = any(block.kind == "call" for block in self._blocks.all)
        ending, usage = self._ending(self._last, called), _usage(self._first, self._last)
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def failure_events(self, error: InvalidJob) -> Iterator[Event]:
        yield error_body(error)

    def _stop(self, block: Block, chunk: Chunk) -> Iterator[Event]:
        """Clients fill in what an unfinished `input` lacks, so only the way in which the stream
        ends can tell them not to run the call: out of tokens, or else with an error."""
        if block.kind == "call" and block.status == "incomplete":
            if chunk.finish_reason in (None, "stop"):
                message = f"the model wrote a malformed call of {block.name}; ask again"
                raise ApiError(message, "malformed_call")
            return
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _sign(block.text)}
            yield _about(block, "delta", delta=signature)
        yield _about(block, "stop")

    def _message(self, content: list[Any], usage: dict[str, Any]) -> dict[str, Any]:
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self._model}
        unended = {"stop_reason": None, "stop_sequence": None}
        return message | {"content": content, "usage": usage} | unended

    def _ending(self, last: Chunk | Result, called: bool) -> dict[str, str | None]:
        if last.finish_reason == "stop":
            reason = "stop_sequence" if last.stop_string else "tool_use" if called else "end_turn"
        elif last.finish_reason == "length" and last.completion_tokens != self._job.max_tokens:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": last.stop_string}


def _about(block: Block, what: str, **keys: Any) -> Event:
    return {"type": f"content_block_{what}", "index": block.index, **keys}


def _empty(block: Block) -> dict[str, Any]:
    if block.kind == "call":
        return _tool_use(block.call_id, block.name, {})
    if block.kind == "text":
        return {"type": "text", "text": ""}
    return {"type": "thinking", "thinking": "", "signature": ""}


def _tool_use(id: str, name: str, input: object) -> dict[str, Any]:
    return {"type": "tool_use", "id": id, "name": name, "input": input}


def _input(call: ToolCall) -> object:
    try:
        return json.loads(call.arguments, parse_float=finite_float)
    except (ValueError, RecursionError) as error:
        message = f"the model's call of {call.name} cannot be passed on: {error}"
        raise ApiError(message, "invalid_output") from None


def _sign(thought: str) -> str:
    """Clients drop a thinking block that has no signature. We never check one."""
    return hashlib.sha256(thought.encode()).hexdigest()


def _usage(first: Chunk | Result, last: Chunk | Result) -> dict[str, Any]:
    """Anthropic's `input_tokens` leave out those that came from the cache."""
    cached = first.cached_tokens or 0
    usage: dict[str, Any] = {
        "input_tokens": (first.prompt_tokens or 0) - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": last.completion_tokens or 0,
    }
    if last.reasoning_tokens is not None:
        usage["output_tokens_details"] = {"thinking_tokens": last.reasoning_tokens}
    return usage
