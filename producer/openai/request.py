"""What completion and chat requests share: from a body to the jobs that answer it. No I/O."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tokenspool.producer.client.samples import samples
from tokenspool.producer.openai.answer_size import check_answer_size
from tokenspool.producer.openai.scheduling import SubmitBody
from tokenspool.schemas.codec import encode_job
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.formats import FIRST_FORMAT, FORMAT
from tokenspool.schemas.job import (
    CONSTRAINT_FIELDS,
    Count,
    Extra,
    Job,
    over_defaults,
    parse_large_job,
    whole,
)
from tokenspool.schemas.submission import SubmitOptions

MAX_CHOICES = 1024
MAX_REQUEST_BYTES = 32 * 2**20  # Of all its jobs, each of which repeats what the choices share.

# These mean the same in a request as in a job: OpenAI's own, then our extras.
_JOB_FIELDS = (
    *("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "seed", "stop"),
    *("top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos", "stop_token_ids"),
    *("include_stop_str_in_output", "time_limit", "json_schema", "regex", "grammar"),
    *("logprobs_mode", "chat_template_kwargs", "add_special_tokens", "skip_special_tokens"),
    "cache_salt",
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
    # vLLM's, which tools that were written for it may send with every request.
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (False,),
}


@dataclass(frozen=True, slots=True)
class Translation:
    """All that is needed of a request to run and to answer it."""

    model: str
    jobs: list[Job]  # One per choice: each prompt's `n` samples stand together.
    n: int
    stream: bool
    include_usage: bool
    options: SubmitOptions


class Request(SubmitBody):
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
        usable = {name: defaults[name] for name in defaults if name in _JOB_FIELDS}
        fields = over_defaults(self._take_sampling(), usable)
        fields |= self.own_fields(fields, defaults, format)
        no_ops = _NO_OP_VALUES | {"best_of": (1, self.n)}
        for name, value in self.rest.items():
            if name not in _IGNORED and value not in no_ops.get(name, ()):
                raise InvalidJob.about(name, "is not supported here")
        jobs = _jobs(fields, prompts, self.n, format)
        return Translation(self.model, jobs, self.n, self.stream, self._wants_usage(), options)

    def _wants_usage(self) -> bool:
        for name, value in self.stream_options.items():
            known = name == "include_obfuscation" or (name == "include_usage" and value is True)
            if not (known or value is None or value is False):
                complaint = f'has "{name:.64}": {value!r:.60}, which is not supported'
                raise InvalidJob.about("stream_options", complaint)
        return bool(self.stream_options.get("include_usage"))

    def _take_sampling(self) -> dict[str, Any]:
        fields = {name: self.rest.pop(name) for name in _JOB_FIELDS if name in self.rest}
        if self.max_completion_tokens is not None:  # The newer name wins where a tool sends both.
            fields["max_tokens"] = self.max_completion_tokens
        if fields.get("top_p") == 0 and fields["top_p"] is not False:  # Only the likeliest is left.
            fields |= {"top_p": 1, "temperature": 0}
        if (schema := self._schema()) is not None:
            if fields.keys() & CONSTRAINT_FIELDS:
                complaint = 'cannot go with "json_schema", "regex" or "grammar"'
                raise InvalidJob.about("response_format", complaint)
            fields["json_schema"] = schema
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


def _jobs(fields: dict[str, Any], prompts: list[dict[str, Any]], n: int, format: int) -> list[Job]:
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
            message = f"one job per choice makes more than {MAX_REQUEST_BYTES:,} bytes in all"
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
