"""The answer to a request: one body made of results, or events made of chunks."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from tokenspool.producer.openai.errors import raise_if_failed
from tokenspool.producer.openai.logprobs import chat_logprobs, completion_logprobs
from tokenspool.producer.openai.request import ApiRequest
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
        self._prompt_tokens = 0
        self._completion_tokens = 0

    def body(self, results: Sequence[Result]) -> dict[str, Any]:
        """`results` are in the order of the request's jobs."""
        choices = []
        for index, result in enumerate(results):
            text, choice = self._choice(index, result)
            if self._request.chat:
                choice["message"] = {"role": "assistant", "content": text, "refusal": None}
            choices.append(choice)
        return self._envelope("chat.completion", choices) | {"usage": self._usage()}

    def events(self, index: int, chunk: Chunk) -> Iterator[dict[str, Any]]:
        """What the next chunk of job `index` adds."""
        first = index not in self._lengths
        text, choice = self._choice(index, chunk)
        if self._request.chat:
            if first:
                delta = {"role": "assistant", "content": ""}
                yield self._event(
                    choice | {"delta": delta, "logprobs": None, "finish_reason": None}
                )
            choice["delta"] = {"content": text} if text or chunk.pieces else {}
        if text or chunk.pieces or chunk.prompt_pieces or chunk.finish_reason:
            yield self._event(choice)

    def usage_event(self) -> dict[str, Any]:
        return self._envelope("chat.completion.chunk", []) | {"usage": self._usage()}

    def _choice(self, index: int, output: Chunk | Result) -> tuple[str, dict[str, Any]]:
        raise_if_failed(output)
        job = self._request.jobs[index]
        text = (output.prompt or "") + output.text
        start = self._lengths.get(index, 0)
        self._lengths[index] = start + len(text)
        self._completion_tokens += output.completion_tokens or 0
        if index % self._request.n == 0:  # A prompt counts once, however many samples it has.
            self._prompt_tokens += output.prompt_tokens or 0

        choice: dict[str, Any] = {"index": index}
        if self._request.chat:
            choice["logprobs"] = chat_logprobs(output, job.stop) if job.logprobs else None
        else:
            choice["text"] = text
            choice["logprobs"] = completion_logprobs(output, start) if job.logprobs else None
        choice["finish_reason"] = _FINISH_REASONS[output.finish_reason]
        return text, choice

    def _event(self, choice: dict[str, Any]) -> dict[str, Any]:
        event = self._envelope("chat.completion.chunk", [choice])
        return event | {"usage": None} if self._request.include_usage else event

    def _envelope(self, chat_object: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": chat_object if self._request.chat else "text_completion",
            "created": self._created,
            "model": self._request.model,
            "choices": choices,
        }

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
