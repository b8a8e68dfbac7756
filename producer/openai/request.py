"""What completion and chat requests share: from a body to the jobs that answer it. No I/O."""

import difflib
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Generic

from pydantic import BeforeValidator, Field
from typing_extensions import TypeVar

from tokenspool.producer.client.samples import samples
from tokenspool.producer.openai.answer_size import check_answer_size
from tokenspool.producer.openai.scheduling import TIER_OF, SubmitBody
from tokenspool.producer.openai.targets import Target
from tokenspool.producer.vllm import fields as vllm
from tokenspool.producer.vllm.reports import Reports
from tokenspool.schemas.codec import encode_job
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.formats import FIRST_FORMAT, FORMAT
from tokenspool.schemas.job import (
    CONSTRAINT_FIELDS,
    SYNONYMS,
    Count,
    Extra,
    Job,
    over_defaults,
    parse_large_job,
    whole,
)
from tokenspool.schemas.pooling import AnyJob
from tokenspool.schemas.submission import SubmitOptions

MAX_CHOICES = 1024
MAX_REQUEST_BYTES = 32 * 2**20  # Of all its jobs, each of which repeats what the choices share.

# These mean the same in a request as in a job: OpenAI's own, then our extras.
JOB_FIELDS = (
    *("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "seed", "stop"),
    *("top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos", "stop_token_ids"),
    *("include_stop_str_in_output", "time_limit", "json_schema", "regex", "grammar"),
    *("logprobs_mode", "chat_template_kwargs", "add_special_tokens", "skip_special_tokens"),
    *("cache_salt", "truncate_prompt_tokens", "allowed_token_ids", "bad_words", "adapter"),
)
# No value of these changes the answer.
_IGNORED = (
    *("user", "safety_identifier", "metadata", "store", "prediction"),
    *("prompt_cache_options", "prompt_cache_retention", "parallel_tool_calls"),
)
# These we do not honour, so they pass only with a value that asks for nothing.
_NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "reasoning": (False,),
    "reasoning_effort": ("none",),
    "suffix": ("",),
    "echo": (False,),
    "top_logprobs": (0,),
    **vllm.NO_OP_VALUES,
}
_INSTEAD = {
    "functions": 'use "tools"',
    "function_call": 'use "tool_choice"',
    "modalities": "only text is generated",
    "audio": "only text is generated",
    "suffix": 'write the model\'s own markers for filling in the middle into "prompt"',
    "echo": "use /v1/completions",
    **dict.fromkeys(("tools", "tool_choice", "reasoning_effort"), "use /v1/chat/completions"),
    **vllm.INSTEAD,
}


J = TypeVar("J", bound=AnyJob, default=Job)


@dataclass(frozen=True, slots=True)
class Translation(Generic[J]):
    """All that is needed of a request to run and to answer it."""

    model: str
    jobs: list[J]  # One per choice: each prompt's `n` samples stand together.
    options: SubmitOptions
    n: int = 1
    stream: bool = False
    include_usage: bool = False
    continuous_usage: bool = False  # Every event has the usage so far.
    thinking_keys: tuple[str, ...] = ()  # Under which a chat's answer shows its thinking.
    reports: Reports = Reports()  # noqa: RUF009
    echo: dict[str, Any] = field(default_factory=dict)  # What the answer repeats of the request.

    def including(self: "Translation", *extras: Extra) -> "Translation":
        jobs = [job.model_copy(update={"include": [*job.include, *extras]}) for job in self.jobs]
        return replace(self, jobs=jobs)

    def sent_to(self: "Translation[Any]", target: Target) -> "Translation[Any]":
        """For submitting. The answer names the model as the request did."""
        return replace(self, model=target.model, jobs=[*map(target.applied_to, self.jobs)])

    @property
    def service_tier(self) -> str:
        return TIER_OF[self.options.get("priority") or "normal"]

    def only_tokenizing(self: "Translation") -> "Translation":
        """Such a job takes no place in a batch, so it need not wait behind those that do."""
        nothing = {"max_tokens": 0, "min_tokens": 0}
        jobs = [job.model_copy(update=nothing) for job in self.jobs]
        return replace(self, jobs=jobs, options=self.options | {"priority": "high"})


class Request(SubmitBody, vllm.VllmFields):
    """Parameters that are job fields are not declared here, since `Job` checks them."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), BeforeValidator(whole)] = 1
    stream: bool = False
    stream_options: dict[str, Any] = Field(default_factory=dict)
    max_completion_tokens: Count | None = None
    response_format: Any = None

    @abstractmethod
    def prompts(self) -> list[dict[str, Any]]:
        """For each prompt, the job field that holds it."""

    @abstractmethod
    def own_fields(
        self, sampling: dict[str, Any], defaults: Mapping[str, Any], format: int
    ) -> dict[str, Any]:
        """The job fields that this endpoint adds to `sampling`."""

    def translate(self, defaults: Mapping[str, Any] = {}, format: int = FORMAT) -> Translation:
        """Raises `InvalidJob`. `defaults` are job fields that the request may override.

        Call it once, since each step takes the parameters that it honours out of `rest`.
        """
        options, prompts = self.take_options(), self.prompts()
        usable = {name: defaults[name] for name in defaults if name in JOB_FIELDS}
        fields = over_defaults(self._take_sampling(), usable)
        fields = self.with_reports(fields | self.own_fields(fields, defaults, format))
        no_ops = _NO_OP_VALUES | {"best_of": (1, self.n)}
        for name, value in self.rest.items():
            if name not in _IGNORED and value not in no_ops.get(name, ()):
                raise refusal(name, [*type(self).model_fields, *JOB_FIELDS])
        usage, continuous = self._usage_wanted()
        request = Translation(
            self.model,
            jobs_of(fields, prompts, self.n, format),
            options,
            self.n,
            self.stream,
            include_usage=usage,
            continuous_usage=continuous,
            reports=Reports(self.return_token_ids, self.prompt_logprobs),
        )
        return request.including("token_counts") if continuous else request

    def _usage_wanted(self) -> tuple[bool, bool]:
        """At the end of the stream, and in every event. As in vLLM, the second needs the first."""
        known = "include_usage", "continuous_usage_stats", "include_obfuscation"
        for name, value in self.stream_options.items():
            if not (value is None or value is False or (value is True and name in known)):
                complaint = f'has "{name:.64}": {value!r:.60}, which is not supported'
                raise InvalidJob.about("stream_options", complaint)
        usage, continuous, _ = (self.stream and bool(self.stream_options.get(k)) for k in known)
        return usage, usage and continuous

    def _take_sampling(self) -> dict[str, Any]:
        fields = {name: self.rest.pop(name) for name in JOB_FIELDS if name in self.rest}
        if self.max_completion_tokens is not None:  # The newer name wins where a tool sends both.
            fields["max_tokens"] = self.max_completion_tokens
        if fields.get("top_p") == 0 and fields["top_p"] is not False:  # Only the likeliest is left.
            fields |= {"top_p": 1, "temperature": 0}
        constraints = self.constraints()
        if (schema := self._schema()) is not None:
            constraints.append(("response_format", {"json_schema": schema}))
        for name, constraint in constraints:
            if fields.keys() & CONSTRAINT_FIELDS:
                raise InvalidJob.about(name, "cannot go with another schema, regex or grammar")
            fields |= constraint
        return fields

    def _schema(self) -> dict[str, Any] | None:
        match self.response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
            case {"type": "json_schema", "json_schema": dict(named)} if named.get("schema") is None:
                return {}  # Any JSON.
        types = "text, json_object, or json_schema with an object as its json_schema.schema"
        raise InvalidJob.about("response_format", f"must be of the type {types}")


def refusal(name: str, known: Iterable[str], instead: Mapping[str, str] = _INSTEAD) -> InvalidJob:
    """For a parameter that is not honoured. It names what to use instead, if anything is near."""
    others = [each for each in known if each != name]
    meant = SYNONYMS.get(name, name[:64])
    nearest = difflib.get_close_matches(meant, others, n=1, cutoff=0.8)
    advice = instead.get(name) or (f'did you mean "{nearest[0]}"?' if nearest else "leave it out")
    return InvalidJob.about(name, f"is not supported here; {advice}")


def jobs_of(
    fields: dict[str, Any], prompts: Iterable[dict[str, Any]], n: int = 1, format: int = FORMAT
) -> list[Job]:
    """`n` samples of each prompt, with the `fields` that all share."""
    jobs: list[Job] = []
    size = 0
    for prompt in prompts:
        try:
            job = parse_large_job(fields | prompt)
        except InvalidJob as error:
            if error.field != "prompt_token_ids":
                raise
            raise InvalidJob(str(error).replace(error.field, "prompt", 1), field="prompt") from None
        if extras := _extras(job, format):
            job = job.model_copy(update={"include": [*job.include, *extras]})
        size += len(encode_job(job)) * n
        if size > MAX_REQUEST_BYTES:
            message = f"the request's jobs make more than {MAX_REQUEST_BYTES:,} bytes in all"
            raise InvalidJob(message, "body_too_large")
        jobs += samples(job, n)
    check_answer_size(jobs[::n], n)
    return jobs


def _extras(job: Job, format: int) -> list[Extra]:
    """What the answer needs to know of a job, for its `usage`, logprobs and fingerprint."""
    extras: list[Extra] = ["reasoning_tokens"] if job.wants_reasoning else []
    if format == FIRST_FORMAT:  # Its jobs must keep their bytes, to be found again.
        return [*extras, "stop_reason"] if job.logprobs and (job.tools or extras) else extras
    if job.logprobs and job.messages:
        extras.append("stop_reason")
    return [*extras, "model", "usage"]
