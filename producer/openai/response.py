"""The answer to a request: one body made of results, or events made of chunks."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tokenspool.producer.openai.errors import raise_if_failed
from tokenspool.producer.openai.logprobs import chat_logprobs, completion_logprobs
from tokenspool.producer.openai.request import ApiRequest
from tokenspool.producer.openai.scheduling import TIER_OF
from tokenspool.schemas.chunk import Chunk, Result

_FINISH_REASONS = {None: None, "stop": "stop", "length": "length", "time_limit": "length"}


class Response:
    """Use either `body`, or `events` and then `usage_event`. A failed job raises `ApiError`.

    Both ways build their choices with the same code, so streaming and waiting cannot disagree.
    """

    def __init__(self, request: ApiRequest) -> None:
        self.id = ("chatcmpl-" if request.chat else "cmpl-") + uuid.uuid4().hex
        self._request = request
        self._created = int(time.time())
        self._lengths: dict[int, int] = {}  # Of the text so far, for each choice that has begun.
        self._calls: Counter[int] = Counter()  # How many each choice has made so far.
        self._prompt_tokens = self._cached_tokens = 0
        self._completion_tokens = 0
        self._reasoning_tokens = 0
        self._fingerprint: str | None = None

    def body(self, results: Sequence[Result]) -> dict[str, Any]:
        """`results` are in the order of the request's jobs."""
        choices = []
        for index, result in enumerate(results):
            text, choice = self._choice(index, result)
            if self._request.chat:
                choice["message"] = _message(text, result)
            choices.append(choice)
        return self._envelope("chat.completion", choices) | {"usage": self._usage()}

    def events(self, index: int, chunk: Chunk) -> Iterator[dict[str, Any]]:
        """What the next chunk of job `index` adds."""
        first, earlier_calls = index not in self._lengths, self._calls[index]
        text, choice = self._choice(index, chunk)
        if self._request.chat:
            if first:
                delta = {"role": "assistant", "content": ""}
                yield self._event(
                    choice | {"delta": delta, "logprobs": None, "finish_reason": None}
                )
            choice["delta"] = _delta(text, chunk, earlier_calls)
        if (
            text
            or choice.get("delta")
            or chunk.pieces
            or chunk.prompt_pieces
            or chunk.finish_reason
        ):
            yield self._event(choice)

    def usage_event(self) -> dict[str, Any]:
        return self._envelope("chat.completion.chunk", []) | {"usage": self._usage()}

    def _choice(self, index: int, output: Chunk | Result) -> tuple[str, dict[str, Any]]:
        raise_if_failed(output)
        job = self._request.jobs[index]
        if output.model:
            self._fingerprint = output.model.fingerprint
        text = (output.prompt or "") + output.text
        start = self._lengths.get(index, 0)
        self._lengths[index] = start + len(text)
        self._completion_tokens += output.completion_tokens or 0
        self._reasoning_tokens += output.reasoning_tokens or 0
        if output.tool_calls:
            self._calls[index] += len(output.tool_calls)
        if index % self._request.n == 0:  # A prompt counts once, however many samples it has.
            self._prompt_tokens += output.prompt_tokens or 0
            self._cached_tokens += output.cached_tokens or 0

        choice: dict[str, Any] = {"index": index}
        if self._request.chat:
            choice["logprobs"] = chat_logprobs(output, job) if job.logprobs else None
        else:
            choice["text"] = text
            choice["logprobs"] = completion_logprobs(output, start) if job.logprobs else None
        choice["finish_reason"] = _FINISH_REASONS[output.finish_reason]
        if output.finish_reason == "stop" and self._calls[index]:
            choice["finish_reason"] = "tool_calls"
        return text, choice

    def _event(self, choice: dict[str, Any]) -> dict[str, Any]:
        event = self._envelope("chat.completion.chunk", [choice])
        return event | {"usage": None} if self._request.include_usage else event

    def _envelope(self, chat_object: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        envelope = {
            "id": self.id,
            "object": chat_object if self._request.chat else "text_completion",
            "created": self._created,
            "model": self._request.model,
            "choices": choices,
        }
        if self._fingerprint:
            envelope["system_fingerprint"] = self._fingerprint
        if self._request.chat:
            envelope["service_tier"] = TIER_OF[self._request.scheduling.priority]
        return envelope

    def _usage(self) -> dict[str, Any]:
        usage: dict[str, Any] = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        if self._request.jobs[0].wants_reasoning:
            usage["completion_tokens_details"] = {"reasoning_tokens": self._reasoning_tokens}
        return usage


def _message(text: str, result: Result) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
    if result.reasoning:
        message["reasoning_content"] = result.reasoning
    if result.tool_calls:
        message["content"] = text or None
        message["tool_calls"] = [call.as_openai() for call in result.tool_calls]
    return message


def _delta(text: str, chunk: Chunk, earlier_calls: int) -> dict[str, Any]:
    delta: dict[str, Any] = {}
    if chunk.reasoning:
        delta["reasoning_content"] = chunk.reasoning
    if chunk.tool_calls:
        calls = enumerate(chunk.tool_calls, earlier_calls)
        delta["tool_calls"] = [{"index": index, **call.as_openai()} for index, call in calls]
    if text or (chunk.pieces and not delta):
        delta["content"] = text
    return delta
