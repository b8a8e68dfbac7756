"""A running job: its sequences' tokens in, its chunks out."""

import math
import time
from operator import attrgetter
from typing import Any

from tokenspool.schemas.codec import encode_chunk
from tokenspool.worker.engine.sequence import Fault
from tokenspool.worker.handoff import Assignment, EncodedChunk
from tokenspool.worker.text.arrays import arrays_wanted, token_arrays
from tokenspool.worker.text.pieces import Pieces
from tokenspool.worker.text.plan import Plan
from tokenspool.worker.text.transcript import Transcript

_fault = attrgetter("fault")


def failure(assignment: Assignment, fault: Fault) -> EncodedChunk:
    """The last chunk of a job to which this owner has added nothing."""
    chunk = {
        "finish_reason": "error",
        "completion_tokens": len(assignment.token_ids),
        "error": fault._asdict(),
    }
    return EncodedChunk(assignment.key, encode_chunk(chunk), [], "error")


class Generation:
    def __init__(
        self,
        assignment: Assignment,
        received: float,
        plan: Plan,
        pieces: Pieces,
        model: dict[str, str],
    ) -> None:
        """`received` is when the assignment arrived, by `time.monotonic`."""
        job = plan.job
        self.key, self.sequences = assignment.key, plan.sequences
        self.opened = assignment.first_token is not None  # The first chunk has been made.
        self.streamed = not assignment.interval  # Otherwise nobody reads it as it runs.
        self.deadline = received - assignment.elapsed + (job.time_limit or math.inf)
        self._assignment, self._plan, self._pieces, self._model = assignment, plan, pieces, model
        self._submitted = received - assignment.elapsed - assignment.queued
        self._first_token, self._arrays = assignment.first_token, arrays_wanted(job)
        self._texts, self._skipped = pieces.texts(job.skip_special_tokens), plan.skipped_in_stops
        skipped = [*self._skipped.values()]
        self._transcript = Transcript(job.stop, job.include_stop_str_in_output, skipped)
        self._reply = plan.reply  # If there is one, it takes the transcript's place.
        self._read = self._released = len(plan.prompt.ids) + len(assignment.token_ids)
        self._unsent = 0  # Released tokens with nothing to show, which ride with the next chunk.
        self._quiet_until = 0.0

    def read(self) -> bool:
        """Take in the new tokens. Return whether the job is over."""
        if sequence := self._plan.generating:
            tokens = sequence.tokens[self._read :]
            if self._reply:
                self._read += self._reply.add_all(tokens)
                return self._reply.stopped or sequence.finished
            pieces: list[bytes | str] = [*map(self._texts.__getitem__, tokens)]
            if self._skipped:
                pieces = [self._skipped.get(id, self._texts[id]) for id in tokens]
            self._read += self._transcript.add_all(pieces)
            return self._transcript.stopped or sequence.finished
        return all(each.finished for each in self.sequences) or any(
            each.fault for each in self.sequences
        )

    @property
    def generated(self) -> int:
        return self._read - len(self._plan.prompt.ids)

    def next_chunk(self, now: float) -> EncodedChunk | None:
        """The next chunk of a job that goes on, if it is due and there is anything to put in it."""
        sequence = self._plan.generating
        if now < self._quiet_until or not (sequence and sequence.generated):
            return None
        if self._plan.constraint and len(sequence.tokens) == sequence.request.max_length:
            return None  # It awaits its last mask. A next owner must have a token left to draw.
        self.read()
        if interval := self._assignment.interval:
            # On multiples of the clock, so that a whole batch's chunks share one call to Redis.
            self._quiet_until = (now // interval + 1) * interval
        tokens, chunk = self._body(*(self._reply or self._transcript).release())
        if not chunk:
            self._unsent = len(tokens)
            return None
        return self._seal(chunk, tokens, None)

    def last_chunk(self, out_of_time: bool = False) -> EncodedChunk:
        fault, generated = next(filter(None, map(_fault, self.sequences)), None), self.generated
        reply, plan, include = self._reply, self._plan, self._plan.job.include
        if (reply or self._transcript).stopped:
            fault = None  # A step with a draft may have gone on past the stop string, and failed.
        if fault and not generated:
            return failure(self._assignment, fault)
        complete = bool(plan.constraint) and not fault and self._is_complete()
        tokens, chunk = self._body(*(reply.close(complete) if reply else self._transcript.close()))

        stop_reason = None if fault else self._stop_reason()
        otherwise = "time_limit" if out_of_time else "length"
        stopped = stop_reason or complete or (reply and reply.stopped)
        finish_reason = "error" if fault else "stop" if stopped else otherwise
        chunk |= {"finish_reason": finish_reason, "completion_tokens": generated}
        # A key that was asked for is there even if no chunk had anything to put in it.
        if not generated:
            chunk |= token_arrays(self._arrays, "", [], [], self._pieces)
        if plan.prompt_from == len(plan.prompt.ids):
            chunk |= token_arrays(self._arrays, "prompt_", [], [], self._pieces)
        if reply:
            chunk = reply.unused_keys() | chunk
        if "reasoning_tokens" in include:
            chunk["reasoning_tokens"] = reply.reasoning_tokens if reply else 0
        if fault:
            chunk["error"] = fault._asdict()
        if "stop_reason" in include:
            chunk["stop_reason"] = stop_reason
        if "timings" in include:
            chunk["timings"] = {
                "queued": float(self._assignment.queued),
                "first_token": self._first_token,
                "total": time.monotonic() - self._submitted,
            }
        return self._seal(chunk, tokens, finish_reason)

    def _body(self, count: int, output: str | dict[str, Any]) -> tuple[list[int], dict[str, Any]]:
        """`output` is the text of `count` tokens, or from a reply, all of its keys for them."""
        sequence = self._plan.generating
        chunk = {} if self.opened else self._opening()
        if output:
            chunk |= {"text": output} if isinstance(output, str) else output
        tokens: list[int] = []
        if sequence:
            tokens = sequence.tokens[self._released - self._unsent : self._released + count]
            chunk |= token_arrays(self._arrays, "", tokens, sequence.scores[:count], self._pieces)
            del sequence.scores[:count]
            self._released, self._unsent = self._released + count, 0
        return tokens, {key: value for key, value in chunk.items() if value != []}

    def _seal(
        self, chunk: dict[str, Any], tokens: list[int], finish_reason: str | None
    ) -> EncodedChunk:
        if "token_counts" in self._plan.job.include:
            chunk["token_counts"] = [len(tokens)]
        prompt_tokens = len(self._plan.prompt.ids)
        return EncodedChunk(self.key, encode_chunk(chunk), tokens, finish_reason, prompt_tokens)

    def _opening(self) -> dict[str, Any]:
        self.opened, self._first_token = True, time.monotonic() - self._submitted
        plan, job, prompt = self._plan, self._plan.job, self._plan.prompt
        chunk: dict[str, Any] = {"prompt_tokens": len(prompt.ids)}
        if self._assignment.usage or "cached_tokens" in job.include:
            cached = self.sequences[0].cached if self.sequences else 0
            chunk["cached_tokens"] = min(cached or 0, len(prompt.ids))
        if job.echo:
            chunk["prompt"] = prompt.text
        if self._arrays:
            ids = prompt.ids[plan.prompt_from :]
            chunk |= token_arrays(self._arrays, "prompt_", ids, plan.prompt_scores(), self._pieces)
        if prompt.candidates:
            chunk["candidate_logprobs"] = plan.candidate_logprobs()
        extras = {"candidate_token_ids": prompt.candidates, "seed": plan.seed, "model": self._model}
        return chunk | {key: value for key, value in extras.items() if key in job.include}

    def _is_complete(self) -> bool:
        """Whether it ran out of tokens just where its constraint would have had it end."""
        sequence, constraint = self._plan.generating, self._plan.constraint
        return bool(sequence and sequence.finished and constraint and constraint.complete)

    def _stop_reason(self) -> str | None:
        sequence = self._plan.generating
        if self._reply.stopped_by_string if self._reply else self._transcript.stopped:
            return "string"
        if sequence is None:
            return None
        last = sequence.tokens[self._read - 1]  # A draft may have gone on past a reply's last call.
        if last not in sequence.request.stop_ids:
            return None
        return "eos" if last in self._plan.eos_ids else "token"
