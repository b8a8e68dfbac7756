"""A row: the jobs that a record asks for, and the line that answers it."""

import base64
import functools
import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from tokenspool.producer.terminal import json_line
from tokenspool.schemas.chunk import Result, base64_of, floats_of
from tokenspool.schemas.codec import encode_job
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.formats import FORMAT
from tokenspool.schemas.job import PROMPT_FIELDS, Job
from tokenspool.schemas.pooling import AnyJob
from tokenspool.schemas.submission import SubmitOptions

if TYPE_CHECKING:
    from tokenspool.producer.openai.request import Translation

# What the journal keeps of a finished row. It holds nothing that an edit elsewhere in the file
# would change, such as the row's number. The row failed if its "error" is set. An "embedding" is
# base64 of float32, which takes a quarter of the room.
Answer = dict[str, Any]

SMALL_ROW_BYTES = 4096


def failure(code: str, message: str) -> Answer:
    return {"error": {"code": code, "message": message}}


@dataclass(slots=True, kw_only=True)
class _Row:
    place: str
    model: str | None = None
    jobs: list[AnyJob] = field(default_factory=list)
    payloads: list[bytes] = field(default_factory=list)
    options: SubmitOptions = field(default_factory=SubmitOptions)
    refusal: Answer | None = None  # Set in place of jobs.
    refused_field: str | None = None

    def _digest(self, described: bytes) -> bytes:
        """Of all that the answer depends on."""
        return hashlib.sha256(b"".join([described, *self.payloads])).digest()[:16]


def _describe(model: str | None, shape: object, shows_model: bool) -> bytes:
    return json.dumps([[model, shape], shows_model]).encode()


_describe_native = functools.cache(_describe)  # A file's native rows share a few descriptions.


@dataclass(slots=True, kw_only=True)
class NativeRow(_Row):
    label: Any = None
    generates: bool = True
    meta: bytes = b""  # As a line of JSON, which can be a tenth of the size of its objects.
    sampled: bool = False  # With --n, even --n 1, so that a reader can rely on the shape.

    def digest(self) -> bytes:
        return self._digest(
            _describe_native(self.model, self.sampled, "model" in self.jobs[0].include)
        )

    def shrink(self) -> int:
        """Drop what is not needed once the row has been sent. Returns the bytes that it holds."""
        size = sum(map(len, self.payloads))
        job = self.jobs[0]
        if not isinstance(job, Job):
            size *= 3  # Its text stays, and is in its bundle's payload too.
        elif size > SMALL_ROW_BYTES:
            emptied = {name: prompt[:0] for name in PROMPT_FIELDS if (prompt := getattr(job, name))}
            self.jobs = [job.model_copy(update=emptied)] * len(self.jobs)
        return size + len(self.meta) + (0 if type(self.label) is int else len(str(self.label)))

    def answer(self, results: Sequence[Result]) -> Answer:
        outputs = [output_of(job, result) for job, result in zip(self.jobs, results, strict=True)]
        if vector := outputs[0].get("embedding"):
            outputs[0]["embedding"] = base64_of(vector)
        if not self.sampled:
            return outputs[0]
        failed = [{"error": output["error"]} for output in outputs if "error" in output]
        return {"samples": outputs, **(failed[0] if failed else {})}

    def line(self, answer: Answer) -> bytes:
        """Any embedding follows the newline, still packed, since a table has no use for digits."""
        line = {"id": self.label, **answer}
        if error := answer.get("error"):
            line["error"] = {**error, "message": f"{self.place}: {error['message']}"}
            if not self.generates:
                line = {"id": self.label, "finish_reason": "error", **line}
            elif "samples" not in answer:
                line = {"id": self.label, "text": "", "finish_reason": "error", **line}
                line.setdefault("completion_tokens", 0)
        vector = line.pop("embedding", "").encode()
        meta = b', "meta": %b' % self.meta[:-1] if self.meta else b""
        return b"%b%b}\n%b" % (json_line(line)[:-2], meta, vector)


@dataclass(slots=True, kw_only=True)
class OpenAIRow(_Row):
    value: Any = None
    request: "Translation[Any] | None" = None

    def digest(self) -> bytes:
        return self._digest(_describe(self.model, self.value, "model" in self.jobs[0].include))

    def shrink(self) -> int:
        """The answer is made from the line and its jobs, so both stay, beside the payloads."""
        return len(json_line(self.value)) + 2 * sum(map(len, self.payloads))

    def answer(self, results: Sequence[Result]) -> Answer:
        from tokenspool.producer.openai.batch_lines import answer_line

        assert self.request is not None
        line = answer_line(self.value, self.request, results)
        return {"error": line["error"]} if line["error"] else line

    def line(self, answer: Answer) -> bytes:
        from tokenspool.producer.openai.batch_lines import error_line

        if error := answer["error"]:
            message = f"{self.place}: {error['message']}"
            if "response" in answer:  # It was cut short, and what it has is kept.
                return json_line(answer | {"error": error | {"message": message}})
            answer = error_line(self.value, InvalidJob(message, error["code"], self.refused_field))
        return json_line(answer)


Row = NativeRow | OpenAIRow


def unpacked(line: bytes) -> bytes:
    """A row's line with its embedding as a list of floats."""
    if line.endswith(b"\n"):
        return line
    line, _, vector = line.partition(b"\n")
    # `json` takes ten times as long over floats.
    return b'%b, "embedding": %b}\n' % (line[:-1], to_json(floats_of(base64.b64decode(vector))))


def limit_of(row: Row) -> int | None:
    return job.max_tokens if isinstance(job := row.jobs[0], Job) else None


def with_fields(row: Row, format: int, **fields: object) -> Row:
    jobs = [job.model_copy(update=fields) for job in row.jobs]
    return replace(row, jobs=jobs, payloads=[payload(job, format) for job in jobs])


def endings(answer: Answer) -> list[dict[str, Any]]:
    """For each of the row's jobs that ran: its `finish_reason`, `text` and any `tool_calls`."""
    if "response" in answer:
        from tokenspool.producer.openai.batch_lines import endings_in

        return endings_in(answer["response"]["body"])
    return list(answer.get("samples", [answer]))


def tokens_in(answer: Answer) -> tuple[int, int]:
    """Of the row's prompts, and of its completions."""
    counted = [answer["response"]["body"]["usage"]] if "response" in answer else endings(answer)
    return (
        sum(each.get("prompt_tokens") or each.get("input_tokens", 0) for each in counted),
        sum(each.get("completion_tokens") or each.get("output_tokens", 0) for each in counted),
    )


def payload(job: AnyJob, format: int = FORMAT) -> bytes:
    """Every job reports its model, which is how a journal keeps to one."""
    return encode_job(job, format, include=sorted({*job.include, "model"}))


def output_of(job: AnyJob, result: Result, but: Collection[str] = ()) -> Answer:
    left_out = {"id", *but} if "model" in job.include else {"id", "model", *but}
    if not isinstance(job, Job):
        left_out |= {"text", "completion_tokens"}
    output = result.model_dump(mode="json", exclude=left_out, exclude_unset=True)
    if result.finish_reason == "cancelled":
        output |= failure("cancelled", "the job was cancelled")
    if isinstance(job, Job) and job.candidates and (probabilities := result.candidate_probs):
        shares: dict[str, float] = {}
        for candidate, share in zip(job.candidates, probabilities, strict=True):
            name = candidate if isinstance(candidate, str) else json.dumps(candidate)
            shares[name] = shares.get(name, 0) + share
        output["candidate_probs"] = shares
    if result.prompt_logprobs is not None:
        output["perplexity"] = result.perplexity
    return output
