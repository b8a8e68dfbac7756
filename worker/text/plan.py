"""A job as requests to the engine."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from threading import Event
from typing import Any, TypeVar

from tokenspool.schemas.errors import InvalidJob, SetupError
from tokenspool.schemas.formats import FIRST_FORMAT, FORMAT
from tokenspool.schemas.job import MODEL_DEFAULT_FIELDS, Job, parse_job
from tokenspool.worker.engine.interface import Adapter, Request, Sampling, Score, Vision
from tokenspool.worker.handoff import Assignment
from tokenspool.worker.text.constraints.matcher import ConstraintCompiler, Matcher
from tokenspool.worker.text.constraints.validation import Validators, validators_for
from tokenspool.worker.text.pieces import Pieces
from tokenspool.worker.text.prompts.encoder import (
    Prompt,
    PromptEncoder,
    Rendered,
    adds_special_tokens,
)
from tokenspool.worker.text.replies.reader import ReplyReader
from tokenspool.worker.text.replies.reply import Reply

Value = TypeVar("Value")
NO_IDS = frozenset[int]()
NEVER = Event()


@dataclass(slots=True)
class Plan:
    """The requests that answer a job. One that only echoes or counts its prompt has none."""

    job: Job
    prompt: Prompt
    seed: int
    eos_ids: frozenset[int]  # Empty with `ignore_eos`.
    prompt_from: int  # Where the prompt's arrays start, as a position.
    constraint: Matcher | None = None
    validators: Validators | None = None
    reply: Reply | None = None  # Reads thinking and calls. It has seen the published tokens.
    # Special tokens that are left out of the text although a stop string names them, by id.
    skipped_in_stops: dict[int, str] = field(default_factory=dict)
    # Either one that generates, or any number that only score. One that scores the prompt goes
    # first: the others can use its pages, but it cannot use theirs.
    requests: list[Request] = field(default_factory=list)
    scores_prompt: bool = False  # Whether the first request does.
    adapter: Adapter | None = None

    def use(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.requests = [each._replace(adapter=adapter) for each in self.requests]

    def prompt_scores(self, scores: list[list[Score]]) -> list[Score | None]:
        """From `prompt_from` on, given each request's. Position 0 has no score."""
        own = scores[0] if self.scores_prompt else []
        return [None, *own] if self.prompt_from == 0 else [*own]

    def candidate_logprobs(self, scores: list[list[Score]]) -> list[float]:
        """Candidates that differ only in their last token share one request."""
        sums: dict[tuple[int, ...], float] = {}
        for request, own in [*zip(self.requests, scores, strict=True)][self.scores_prompt :]:
            prefix, logprobs = request.prompt[self.prompt.shared :], [each.logprob for each in own]
            for token, last in zip(request.last_tokens, logprobs[len(prefix) :], strict=True):
                sums[*prefix, token] = math.fsum([*logprobs[: len(prefix)], last])
        return [sums[tuple(each)] for each in self.prompt.candidates]


class Planner:
    """Safe to call from any thread."""

    def __init__(
        self,
        tokenizer: Any,
        eos_ids: list[int],
        vocabulary: int,
        context: int,
        response_template: dict[str, Any] | None = None,
        generation_config: Mapping[str, Any] = {},
        vision: Vision | None = None,
    ) -> None:
        self._defaults = _sampling_defaults(generation_config)
        self.pieces = Pieces(tokenizer.backend_tokenizer, vocabulary)
        # A chat model's configuration often keeps its base model's EOS, and not its own.
        eos_ids = [*dict.fromkeys([*eos_ids, tokenizer.eos_token_id])]
        eos_ids = [id for id in eos_ids if id is not None and id < vocabulary]
        self._eos_ids, self._context = frozenset(eos_ids), context
        by_format = {FIRST_FORMAT: getattr(tokenizer, "unmended", tokenizer), FORMAT: tokenizer}
        self._encoders = {
            format: PromptEncoder(
                each, format, eos_ids, vocabulary, context, self.pieces.longest, vision
            )
            for format, each in by_format.items()
        }
        self._compile = ConstraintCompiler(tokenizer, eos_ids, vocabulary)
        self._read = ReplyReader(tokenizer, self.pieces, response_template)

    def __call__(
        self, jobs: list[tuple[Job, Assignment]], cancelled: Event = NEVER
    ) -> list[Plan | Exception]:
        """Jobs that arrive together are tokenized together. Each one's fault is its own.

        Once `cancelled` is set, any long piece of work ends with a `CancelledError`.
        """
        encoders = self._encoders
        texts = [
            _caught(encoders[each.format].render, job, each.submitted, cancelled)
            for job, each in jobs
        ]
        groups: dict[tuple[int, bool], dict[int, str]] = {}
        for index, (job, assignment) in enumerate(jobs):
            if isinstance(own := texts[index], Rendered) and own.text is not None:
                groups.setdefault((assignment.format, adds_special_tokens(job)), {})[index] = (
                    own.text
                )
        ids: dict[int, list[int]] = {}
        for (format, special), alike in groups.items():
            found = _caught(encoders[format].tokenize, [*alike.values()], special)
            if isinstance(found, list):  # If the tokenizer has failed, each job tries by itself.
                ids.update(zip(alike, found, strict=True))
        return [
            text
            if isinstance(text, Exception)
            else _caught(self._plan, *jobs[i], text, ids.get(i), cancelled)
            for i, text in enumerate(texts)
        ]

    def _plan(
        self,
        job: Job,
        assignment: Assignment,
        rendered: Rendered,
        ids: list[int] | None,
        cancelled: Event,
    ) -> Plan:
        format = assignment.format
        if self._defaults and format != FIRST_FORMAT:
            left_out = self._defaults.keys() - job.model_fields_set
            job = job.model_copy(update={name: self._defaults[name] for name in left_out})
        prompt = self._encoders[format](job, rendered, ids, cancelled, assignment.length)
        ids = prompt.ids
        seed = assignment.seed if job.seed is None else job.seed
        eos_ids = NO_IDS if job.ignore_eos else self._eos_ids
        start = slice(job.prompt_from, None).indices(len(ids))[0]
        plan = Plan(job, prompt, seed, eos_ids, start)

        wanted = job.scores_prompt
        owed = wanted and assignment.first_token is None and max(start, 1) < len(ids)
        score_from = max(start, 1) if owed else None
        plan.scores_prompt = score_from is not None
        room = 0 if prompt.candidates else max((assignment.length or self._context) - len(ids), 0)
        only_scores = prompt.candidates or job.max_tokens == 0 or (wanted and not job.max_tokens)
        if not (room or only_scores):
            message = f"the prompt has {len(ids)} tokens, which fill the model's context"
            raise InvalidJob(f"{message} and leave no room for output", "prompt_too_long")
        if max_tokens := room if job.max_tokens is None else min(room, job.max_tokens):
            scored = job.logprobs or job.top_logprobs or "ranks" in job.include
            reading = self._read(job, format, prompt.ids, prompt.text, self._eos_ids)
            if reading and eos_ids:
                eos_ids = plan.eos_ids = reading.endings
            stop_ids = eos_ids.union(job.stop_token_ids) if job.stop_token_ids else eos_ids
            if job.stop and job.skip_special_tokens:
                named = self.pieces.special_in(job.stop)
                plan.skipped_in_stops = {id: named[id] for id in named.keys() - stop_ids}
            plan.constraint = self._compile(job, assignment, cancelled, reading)
            if plan.constraint:
                plan.validators = validators_for(job, format)
            if reading:
                plan.reply = reading.reply(job, ids, seed, [*plan.skipped_in_stops.values()])
                plan.reply.replay(assignment.token_ids)
            request = Request(
                ids,
                max_tokens,
                min_tokens=job.min_tokens,
                stop_ids=stop_ids,
                sampling=_sampling(job, seed),
                constraint=plan.constraint,
                resumed=assignment.token_ids,
                priority=assignment.priority,
                cache_salt=_salt(job, assignment),
                watched=bool(job.stop) or bool(reading and not reading.offer.parallel),
                streamed=not assignment.interval or job.time_limit is not None,
                top=job.top_logprobs if scored else None,
                score_as_sampled=job.logprobs_mode == "sampled",
                score_from=score_from,
                prompt_top=job.prompt_top_logprobs,
                ranks="ranks" in job.include,
                prompt_ranks="prompt_ranks" in job.include,
            )
            plan.requests.append(request)
        elif score_from:
            request = _scoring(job, assignment, ids[:-1], score_from, ids[-1:])
            ranks = "prompt_ranks" in job.include
            plan.requests.append(
                request._replace(prompt_top=job.prompt_top_logprobs, prompt_ranks=ranks)
            )

        last_tokens: dict[tuple[int, ...], list[int]] = {}
        for *tokens, last in prompt.candidates:
            last_tokens.setdefault(tuple(tokens), []).append(last)
        for prefix, lasts in last_tokens.items():
            with_prefix = [*ids[: prompt.shared], *prefix]
            plan.requests.append(_scoring(job, assignment, with_prefix, prompt.shared, lasts))
        if prompt.images:
            plan.requests = [each._replace(images=prompt.images) for each in plan.requests]
        if "cached_tokens" in job.include and plan.requests and assignment.first_token is None:
            plan.requests[0] = plan.requests[0]._replace(count_cached=True)
        return plan


def _caught(function: Callable[..., Value], *arguments: object) -> Value | Exception:
    try:
        return function(*arguments)
    except Exception as error:  # Besides InvalidJob, a tokenizer or a compiler may raise anything.
        return error


def _salt(job: Job, assignment: Assignment) -> str:
    """A tenant's name holds no colon, so no job's own salt can pass for another tenant's."""
    if not (assignment.tenant or job.cache_salt):
        return ""
    return f"{assignment.tenant or ''}:{job.cache_salt or ''}"


def _scoring(
    job: Job, assignment: Assignment, tokens: list[int], start: int, last_tokens: list[int]
) -> Request:
    salt, priority = _salt(job, assignment), assignment.priority
    return Request(
        tokens, 0, priority=priority, cache_salt=salt, score_from=start, last_tokens=(*last_tokens,)
    )


def _sampling_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """What a model's generation_config.json recommends, as job fields."""
    given = {name: config[name] for name in MODEL_DEFAULT_FIELDS if config.get(name) is not None}
    if config.get("do_sample") is False:
        given["temperature"] = 0
    try:
        checked = parse_job({"prompt": "", **given})
    except InvalidJob as error:
        raise SetupError(f"the model's generation_config.json has a bad value: {error}") from None
    return {name: getattr(checked, name) for name in given}


def _sampling(job: Job, seed: int) -> Sampling:
    return Sampling(
        temperature=job.temperature,
        top_k=job.top_k,
        top_p=job.top_p,
        min_p=job.min_p,
        repetition_penalty=job.repetition_penalty,
        presence_penalty=job.presence_penalty,
        frequency_penalty=job.frequency_penalty,
        logit_bias=job.logit_bias,
        seed=seed,
        repeatable=job.seed is not None or "seed" in job.include,
    )
