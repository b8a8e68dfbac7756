"""A running job: its requests' tokens in, its chunks out."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from tokenspool.schemas.codec import encode_chunk
from tokenspool.worker.engine.interface import Fault, Interruption, Progress, RequestId, Score
from tokenspool.worker.handoff import Assignment, EncodedChunk, Returned
from tokenspool.worker.text.arrays import arrays_wanted, token_arrays
from tokenspool.worker.text.constraints.validation import Validators
from tokenspool.worker.text.pieces import Pieces
from tokenspool.worker.text.plan import Plan
from tokenspool.worker.text.transcript import Transcript

# With an exact count, a caller could guess another's prompt one token at a time.
CACHED_GRAIN = 16


def failure(assignment: Assignment, fault: Fault) -> EncodedChunk:
    """The last chunk of a job to which this worker has added nothing."""
    chunk = {
        "finish_reason": "error",
        "completion_tokens": len(assignment.token_ids),
        "error": fault._asdict(),
    }
    sealed = EncodedChunk(assignment.lease_id, encode_chunk(chunk), [], "error")
    return sealed._replace(completion_tokens=len(assignment.token_ids), fault=fault)


class Generation:
    def __init__(
        self,
        assignment: Assignment,
        received: float,
        plan: Plan,
        pieces: Pieces,
        model: dict[str, str],
        take: Callable[[RequestId], Progress],
    ) -> None:
        """`received` is when the job arrived, by `time.monotonic`. `take` is the engine's."""
        job = plan.job
        self.lease_id, self.requests = assignment.lease_id, plan.requests
        self.interruption: Interruption | None = None
        self.opened = assignment.first_token is not None  # The first chunk has been made.
        self.streamed = not assignment.interval  # Otherwise nobody reads it as it runs.
        self.deadline = received - assignment.elapsed + (job.time_limit or math.inf)
        self._assignment, self._plan, self._pieces = assignment, plan, pieces
        self._adapter = plan.adapter[:2] if plan.adapter else ()
        self._model: dict[str, Any] = {**model}
        if adapter := plan.adapter:
            self._model["adapter"] = {"name": adapter.name, "fingerprint": adapter.fingerprint}
        self._submitted = received - assignment.elapsed - assignment.queued
        self._first_token, self._arrays = assignment.first_token, arrays_wanted(job)
        self._texts, self._skipped = pieces.texts(job.skip_special_tokens), plan.skipped_in_stops
        skipped = [*self._skipped.values()]
        self._transcript = Transcript(job.stop, job.include_stop_str_in_output, skipped)
        self._reply = plan.reply  # If there is one, it takes the transcript's place.
        self._take = take
        # The request that generates. A job that has none only scores, or only echoes.
        self._request = plan.requests[0] if plan.requests and plan.requests[0].max_tokens else None
        self._tokens = [*assignment.token_ids]  # The output, as far as it has been read.
        self._scores: list[Score] = []  # Of its tokens that are not released yet.
        self._released = len(self._tokens)
        self._unsent = 0  # Released tokens with nothing to show, which ride with the next chunk.
        self._prompt_scores: list[list[Score]] = [[] for _ in plan.requests]
        self._unfinished = {*range(len(plan.requests))}
        self._cached: int | None = None
        self._fault: Fault | None = None
        self._has_published, self._quiet_until = False, 0.0

    def read(self, index: int = 0) -> bool:
        """Take in the progress of one of its requests. Return whether the job is over."""
        progress = self._take((self.lease_id, index))
        self._prompt_scores[index] = progress.prompt_scores
        if not index:
            self._cached = progress.cached
        if tokens := progress.tokens:
            self._tokens += tokens[: self._add(tokens)]
            self._scores += progress.scores
        if (self._reply or self._transcript).stopped:
            # The engine may have gone on past the stop string, and what it met there is no matter.
            if progress.finished:
                self._unfinished.clear()
            return True
        if progress.finished:
            self._unfinished.discard(index)
            self._fault = self._fault or progress.fault
        self.interruption = progress.interruption
        return bool(self._fault) or not self._unfinished

    def _add(self, tokens: list[int]) -> int:
        """Returns how many belong to the output, which is fewer if one of them stops it."""
        if self._reply:
            return self._reply.add_all(tokens)
        pieces: list[bytes | str] = [*map(self._texts.__getitem__, tokens)]
        if self._skipped:
            pieces = [self._skipped.get(id, self._texts[id]) for id in tokens]
        return self._transcript.add_all(pieces)

    @property
    def generated(self) -> int:
        return len(self._tokens)

    def next_chunk(self, now: float) -> EncodedChunk | None:
        """The next chunk of a job that goes on, if it is due and there is anything to put in it."""
        if now < self._quiet_until or not self._request:
            return None
        self.read()
        if (interval := self._assignment.interval) and self._tokens:
            # On multiples of the clock, so that a whole batch's chunks share one call to Redis.
            self._quiet_until = (now // interval + 1) * interval
        return self.flush()

    def flush(self) -> EncodedChunk | None:
        """All that has been read and may be published, of a job that goes on."""
        # With all its tokens it awaits its last mask. A next worker must have a token left to draw.
        if not (self._request and 0 < len(self._tokens) < self._request.max_tokens):
            return None
        tokens, chunk = self._body(*(self._reply or self._transcript).release())
        if not chunk:
            self._unsent = len(tokens)
            return None
        self._has_published = True
        return self._seal(chunk, tokens, None)

    def returned(self) -> Returned:
        """A crash counts against the job only if it got no further under this worker."""
        crashed = self.interruption is Interruption.CRASHED and not self._has_published
        return Returned(self.lease_id, crashed)

    def last_chunk(self, out_of_time: bool = False) -> EncodedChunk:
        fault, generated = self._fault, self.generated
        reply, plan, include = self._reply, self._plan, self._plan.job.include
        if fault and not generated:
            return failure(self._assignment, fault)
        complete = bool(plan.constraint) and not fault and self._is_complete()
        ended = complete or (not fault and self._stop_reason() == "eos")
        rest = reply.close(complete, ended) if reply else self._transcript.close()
        tokens, chunk = self._body(*rest)
        if plan.validators and (ended or (reply and reply.all_calls)):
            fault = fault or self._misfit(plan.validators)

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
        if "stop_string" in include:
            chunk["stop_string"] = None if fault else (reply or self._transcript).stop_string
        if "timings" in include:
            chunk["timings"] = {
                "queued": float(self._assignment.queued),
                "first_token": self._first_token,
                "total": time.monotonic() - self._submitted,
            }
        return self._seal(chunk, tokens, finish_reason, generated, fault or ())

    def _misfit(self, validators: Validators) -> Fault | None:
        """Of the whole output, with what earlier workers have published."""
        if reply := self._reply:
            message = validators.fault_in("".join(reply.whole_text), reply.all_calls)
        else:
            written = (self._pieces[id] for id in self._tokens if id not in self._plan.eos_ids)
            message = validators.fault_in(b"".join(written).decode(errors="replace"), ())
        return Fault("invalid_output", message) if message else None

    def _body(self, count: int, output: str | dict[str, Any]) -> tuple[list[int], dict[str, Any]]:
        """`output` is the text of `count` tokens, or from a reply, all of its keys for them."""
        chunk = {} if self.opened else self._opening()
        if output:
            chunk |= {"text": output} if isinstance(output, str) else output
        tokens: list[int] = []
        if self._request:
            tokens = self._tokens[self._released - self._unsent : self._released + count]
            chunk |= token_arrays(self._arrays, "", tokens, self._scores[:count], self._pieces)
            del self._scores[:count]
            self._released, self._unsent = self._released + count, 0
        return tokens, {key: value for key, value in chunk.items() if value != []}

    def _seal(
        self,
        chunk: dict[str, Any],
        tokens: list[int],
        finish_reason: str | None,
        generated: int = 0,
        fault: Sequence[str] = (),
    ) -> EncodedChunk:
        if "token_counts" in self._plan.job.include:
            chunk["token_counts"] = [len(tokens)]
        lengths = len(self._plan.prompt.ids), self._request.max_length if self._request else 0
        payload = encode_chunk(chunk)
        return EncodedChunk(
            self.lease_id, payload, tokens, finish_reason, *lengths, generated, fault, self._adapter
        )

    def _opening(self) -> dict[str, Any]:
        self.opened, self._first_token = True, time.monotonic() - self._submitted
        plan, job, prompt = self._plan, self._plan.job, self._plan.prompt
        chunk: dict[str, Any] = {"prompt_tokens": len(prompt.ids)}
        if self._assignment.usage or "cached_tokens" in job.include or "usage" in job.include:
            cached = min(self._cached or 0, len(prompt.ids))
            chunk["cached_tokens"] = cached - cached % CACHED_GRAIN
        if job.echo:
            chunk["prompt"] = prompt.text
        if self._arrays:
            ids = prompt.ids[plan.prompt_from :]
            scores = plan.prompt_scores(self._prompt_scores)
            chunk |= token_arrays(self._arrays, "prompt_", ids, scores, self._pieces)
        if prompt.candidates:
            chunk["candidate_logprobs"] = plan.candidate_logprobs(self._prompt_scores)
        extras = {"candidate_token_ids": prompt.candidates, "seed": plan.seed, "model": self._model}
        return chunk | {key: value for key, value in extras.items() if key in job.include}

    def _is_complete(self) -> bool:
        """Whether it ran out of tokens just where its constraint would have had it end."""
        constraint = self._plan.constraint
        return bool(constraint and not self._unfinished and constraint.complete)

    def _stop_reason(self) -> str | None:
        if (self._reply or self._transcript).stop_string:
            return "string"
        if not (self._request and self._tokens):
            return None
        if (last := self._tokens[-1]) not in self._request.stop_ids:
            return None
        return "eos" if last in self._plan.eos_ids else "token"
