"""What the answers of both endpoints share: one body made of results, or events made of chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tokenspool.producer.openai.errors import error_body, raise_if_failed
from tokenspool.producer.openai.request import Translation
from tokenspool.schemas.chunk import Chunk, Result
from tokenspool.schemas.errors import InvalidJob

_FINISH_REASONS = {None: None, "stop": "stop", "length": "length", "time_limit": "length"}


class Response(ABC):
    """Use either `body`, or `events` and then `last_events`. A failed job raises `ApiError`.

    Both ways build their choices with the same code, so streaming and waiting cannot disagree.
    """

    id_prefix: str
    body_object: str
    event_object: str

    def __init__(self, request: Translation) -> None:
        self.id = self.id_prefix + uuid.uuid4().hex
        self._request = request
        self._created = int(time.time())
        self._lengths: dict[int, int] = {}  # Of the text so far, for each choice that has begun.
        self._calls: Counter[int] = Counter()  # How many each choice has made so far.
        self._so_far: defaultdict[int, Counter[str]] = defaultdict(Counter)  # Each choice's usage.
        self._prompt_tokens = self._cached_tokens = 0
        self._completion_tokens = 0
        self._reasoning_tokens = 0
        self._fingerprint: str | None = None

    def body(self, results: Sequence[Result]) -> dict[str, Any]:
        """`results` are in the order of the request's jobs."""
        choices = [self._choice(index, result) for index, result in enumerate(results)]
        return self._envelope(self.body_object, choices) | {"usage": self._usage()}

    def events(self, index: int, chunk: Chunk) -> Iterator[dict[str, Any]]:
        """What the next chunk of job `index` adds."""
        choice = self._choice(index, chunk)
        has_tokens = chunk.pieces or chunk.prompt_pieces or choice.get("token_ids")
        if choice.get("text") or choice.get("delta") or has_tokens or chunk.finish_reason:
            yield self._event(choice)

    def last_events(self) -> Iterator[dict[str, Any]]:
        if self._request.include_usage:
            yield self._envelope(self.event_object, []) | {"usage": self._usage()}

    def failure_events(self, error: InvalidJob) -> Iterator[dict[str, Any]]:
        yield error_body(error)

    @abstractmethod
    def _content(self, index: int, output: Chunk | Result) -> dict[str, Any]:
        """The keys of a choice that differ between endpoints. `output` is not counted yet."""

    def _choice(self, index: int, output: Chunk | Result) -> dict[str, Any]:
        raise_if_failed(output)
        self._note_opening(index, output)
        choice = {"index": index, **self._content(index, output)}
        choice |= self._request.reports.of_output(output)
        self._so_far[index]["completion_tokens"] += sum(output.token_counts or ())
        added = len(output.prompt or "") + len(output.text)
        self._lengths[index] = self._lengths.get(index, 0) + added
        self._completion_tokens += output.completion_tokens or 0
        self._reasoning_tokens += output.reasoning_tokens or 0
        self._calls[index] += len(output.tool_calls or ())
        if index % self._request.n == 0:  # A prompt counts once, however many samples it has.
            self._prompt_tokens += output.prompt_tokens or 0
            self._cached_tokens += output.cached_tokens or 0
        called = output.finish_reason == "stop" and self._calls[index]
        choice["finish_reason"] = "tool_calls" if called else _FINISH_REASONS[output.finish_reason]
        return choice

    def _note_opening(self, index: int, output: Chunk | Result) -> None:
        if output.prompt_tokens:
            self._so_far[index]["prompt_tokens"] = output.prompt_tokens
        if output.model:
            own = output.model.adapter
            self._fingerprint = output.model.fingerprint + (f":{own.fingerprint}" if own else "")

    def _event(self, choice: dict[str, Any]) -> dict[str, Any]:
        event = self._envelope(self.event_object, [choice])
        if self._request.continuous_usage:  # As in vLLM, it is that of this choice alone.
            so_far = self._so_far[choice["index"]]
            counts = {key: so_far[key] for key in ("prompt_tokens", "completion_tokens")}
            return event | {"usage": counts | {"total_tokens": so_far.total()}}
        return event | {"usage": None} if self._request.include_usage else event

    def _envelope(self, object: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        envelope = {
            "id": self.id,
            "object": object,
            "created": self._created,
            "model": self._request.model,
            "choices": choices,
        }
        if self._fingerprint:
            envelope["system_fingerprint"] = self._fingerprint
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
