"""A reply's parts as the `text`, `reasoning` and `tool_calls` of chunks."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tokenspool.schemas.job import Job
from tokenspool.worker.text.replies.call_deltas import CallDeltas
from tokenspool.worker.text.replies.calls import Call
from tokenspool.worker.text.replies.scanner import Part, Region, Scanner
from tokenspool.worker.text.transcript import Transcript

ALL = sys.maxsize


class Lengths(NamedTuple):
    tokens: int = 0
    texts: int = 0
    thoughts: int = 0
    calls: int = 0
    deltas: int = 0


class Reply:
    """Stands in for a `Transcript`. It also releases no token while a marker is under way, or a
    call that is not being streamed.

    What it releases depends only on the tokens so far. So a next worker adds the published ones,
    throws their output away, and goes on exactly as this one would have.
    """

    def __init__(
        self,
        job: Job,
        scanner: Scanner,
        call_id: Callable[[int, Call], str],
        skipped: list[str],
        keys: set[str],
        gap: int = ALL,
    ) -> None:
        """`skipped` is as for a `Transcript`, and `keys` are those that the result must have.

        Up to `gap` characters of whitespace after a marker are left out of the text.
        """
        self._scanner, self._call_id, self._keys, self._gap = scanner, call_id, keys, gap
        self._answer = Transcript(job.stop, job.include_stop_str_in_output, skipped)
        self._skip_special_tokens, self._skipped = job.skip_special_tokens, skipped
        offer, streams_calls = job.offer, "tool_call_deltas" in job.include
        self._most_calls = ALL if offer.parallel else 1
        self._deltas = CallDeltas(offer.functions, call_id) if streams_calls else None
        self._held_by_answer = self._text_length = 0
        self._space_to_drop, self._separator = 0, ""
        # What is not released yet, and how much of each was there when nothing was under way.
        self._tokens, self._safe = 0, Lengths()
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[dict[str, str]] = []
        self._reports_thoughts = job.wants_reasoning
        # Where calls open among `_thoughts`. Nothing is released until it is known what they are.
        self._calls_in_thinking: list[tuple[int, Region]] = []
        # Since the start of the reply, for checking it against its schemas.
        self.whole_text: list[str] = []
        self.all_calls: list[Call] = []

    @property
    def stopped(self) -> bool:
        """By a stop string, or by the last call that the job allows."""
        return self._answer.stopped or len(self.all_calls) == self._most_calls

    @property
    def stop_string(self) -> str | None:
        return self._answer.stop_string

    @property
    def reasoning_tokens(self) -> int:
        return self._scanner.reasoning_tokens

    def replay(self, published: list[int]) -> None:
        self.add_all(published)
        self._mark_safe()
        self.release()

    def add_all(self, tokens: list[int]) -> int:
        """Returns how many it took, which is fewer if one stops it."""
        for taken, token in enumerate(tokens):
            if self.stopped:
                return taken
            self._tokens += 1
            self._add_parts(self._scanner.feed(token))
            settled = self._scanner.settled
            if self._deltas and not self.stopped and (call := self._scanner.open_call):
                self._deltas.follow(call, self._text_length)
                settled = self._deltas.streaming
            if settled and not (self._held_by_answer or self._calls_in_thinking):
                self._mark_safe()
        return len(tokens)

    def release(self) -> tuple[int, dict[str, Any]]:
        """Take the tokens that are safe to publish: how many, and a chunk's keys for them."""
        safe, self._safe = self._safe, Lengths()
        keys: dict[str, Any] = {
            "reasoning": "".join(self._thoughts[: safe.thoughts] * self._reports_thoughts),
            "text": "".join(self._texts[: safe.texts]),
            "tool_calls": self._calls[: safe.calls],
        }
        del self._thoughts[: safe.thoughts], self._texts[: safe.texts], self._calls[: safe.calls]
        if self._deltas:
            keys["tool_call_deltas"] = self._deltas.unreleased[: safe.deltas]
            del self._deltas.unreleased[: safe.deltas]
        self._tokens -= safe.tokens
        self._calls_in_thinking = [(at - safe.thoughts, of) for at, of in self._calls_in_thinking]
        keys = {key: value for key, value in keys.items() if value}
        self._keys = self._keys - keys.keys()
        return safe.tokens, keys

    def close(self, complete: bool, ended: bool) -> tuple[int, dict[str, Any]]:
        """Take all that is left. `complete` if only the end of the turn could have followed, and
        `ended` if the model ended the turn."""
        self._add_parts(self._scanner.finish(complete))
        if ended:
            self._take_calls_from_thinking()
        self._texts.append(self._answer.close()[1])
        self._mark_safe()
        return self.release()

    def unused_keys(self) -> dict[str, Any]:
        """Those that no chunk has had anything to put in, empty."""
        return {key: "" if key == "reasoning" else [] for key in sorted(self._keys)}

    def _mark_safe(self) -> None:
        texts, thoughts, calls = len(self._texts), len(self._thoughts), len(self._calls)
        deltas = len(self._deltas.unreleased) if self._deltas else 0
        self._safe = Lengths(self._tokens, texts, thoughts, calls, deltas)

    def _add_parts(self, parts: list[Part]) -> None:
        for part in parts:
            if self.stopped:
                return
            if part.failed_call and self._deltas:
                was_streamed = self._deltas.streaming
                self._deltas.abandon(part.text)
                if was_streamed:  # Its deltas have told of it, so it is not text as well.
                    self.whole_text.append(part.text)
                    self._add_calls([])
                    continue
            if part.special and self._skip_special_tokens:
                if part.kind == "text" and part.text in self._skipped:
                    self._add_to_answer(part.text)
            elif part.kind == "marker":
                self._space_to_drop = ALL if self._scanner.thinking else self._gap
            elif part.kind == "call":
                self._add_calls(part.calls)
            elif part.opens:
                self._calls_in_thinking.append((len(self._thoughts), part.opens))
                self._thoughts.append(self._without_space(part.text))
            elif text := self._without_space(part.text):
                if part.kind == "reasoning":
                    self._thoughts.append(text)
                else:
                    self._add_to_answer((self._separator + text).encode())
                    self.whole_text.append("" if part.special else text)
                    self._text_length += len(self._separator + text)
                    self._separator = ""
                    if not part.special:
                        self._calls_in_thinking.clear()

    def _take_calls_from_thinking(self) -> None:
        """A model that ends its turn on calls, with no answer, meant them. Otherwise a call in the
        thinking is only a thought."""
        calls: list[Call] = []
        for start, region in reversed(self._calls_in_thinking):
            assert region.close
            written = "".join(self._thoughts[start + 1 :])
            closings = [*region.close.finditer(written)]
            if closings and not written[closings[-1].end() :].strip():
                written = written[: closings[-1].start()]
            if not (found := self._scanner.calls_in(region, written)):
                break
            calls[:0] = found
            del self._thoughts[start:]
        self._add_calls(calls)

    def _add_calls(self, calls: Sequence[Call]) -> None:
        self._calls_in_thinking.clear()
        for call in calls[: self._most_calls - len(self.all_calls)]:
            if self._deltas:
                id = self._deltas.complete(call, self._text_length)
            else:
                id = self._call_id(len(self.all_calls), call)
            self._calls.append({"id": id, **call._asdict()})
            self.all_calls.append(call)
        # The space around a call goes with it. Text on both sides of one is kept on two lines.
        self._space_to_drop, self._separator = ALL, "\n" if self._text_length else ""

    def _without_space(self, text: str) -> str:
        if self._space_to_drop:
            dropped = min(len(text) - len(text.lstrip()), self._space_to_drop)
            text = text[dropped:]
            self._space_to_drop = 0 if text else self._space_to_drop - dropped
        return text

    def _add_to_answer(self, piece: bytes | str) -> None:
        self._answer.add(piece)
        self._held_by_answer += 1
        if not self._answer.stopped:
            count, text = self._answer.release()
            self._held_by_answer -= count
            self._texts.append(text)
