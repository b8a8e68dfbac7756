"""`json_schema`, `regex` and `grammar` as masks over the next token, by llguidance."""

import json
from contextlib import suppress
from typing import Any, Self

import llguidance
import llguidance.hf
import llguidance.numpy
import numpy as np

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import CONSTRAINT_FIELDS, Job
from tokenspool.worker.kernels.ragged import Ints

# Given free whitespace, a small model may write nothing else. A schema's `x-guidance` overrides.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def constraint_field(job: Job) -> str | None:
    for name in CONSTRAINT_FIELDS:
        if getattr(job, name) is not None:
            return name
    return None


class Matcher:
    """One job's place in its grammar.

    A matcher in error allows only EOS, which would pass for a normal ending. So each mask is
    computed as soon as its token is known, when an error can still fail the job.
    """

    def __init__(
        self,
        matcher: llguidance.LLMatcher,
        threads: llguidance.LLExecutor,
        vocabulary: int,
        field: str,
        generated: list[int],
    ) -> None:
        self._matcher, self._threads, self._field = matcher, threads, field
        if generated:
            matcher.consume_tokens(generated)
        masks = llguidance.numpy.allocate_token_bitmask(1, vocabulary)
        llguidance.numpy.fill_next_token_bitmask(matcher, masks)
        self.allowed: Ints = masks[0]
        if problem := self._problem():
            raise InvalidJob(problem)

    def advance_all(self, constraints: list[Self], tokens: list[int]) -> list[str | None]:
        masks = np.empty((len(constraints), len(self.allowed)), np.int32)
        matchers = [each._matcher for each in constraints]
        self._threads.consume_token_par([*zip(matchers, tokens, strict=True)])
        rows = [(matcher, row) for row, matcher in enumerate(matchers)]
        llguidance.numpy.fill_next_token_bitmask_par(self._threads, rows, masks)
        for constraint, mask in zip(constraints, masks, strict=True):
            constraint.allowed = mask
        return [each._problem() for each in constraints]

    def _problem(self) -> str | None:
        if not self._matcher.is_error():
            return None
        cause = " ".join(self._matcher.get_error().partition("<state>")[0].split())
        return f'"{self._field}" cannot be followed: {cause:.400}'


class ConstraintCompiler:
    def __init__(self, tokenizer: Any, eos_ids: list[int], vocabulary: int) -> None:
        # This holds the GIL for half a second, so it cannot wait for the first job that needs it.
        self._tokens: llguidance.LLTokenizer | None = None
        with suppress(ValueError):
            self._tokens = llguidance.hf.from_tokenizer(tokenizer, vocabulary, eos_ids or None)
        self._threads = llguidance.LLExecutor()

    def __call__(self, job: Job, generated: list[int]) -> Matcher | None:
        if (field := constraint_field(job)) is None:
            return None
        if self._tokens is None:
            raise InvalidJob(f'"{field}" is not available: llguidance cannot use this tokenizer')
        try:
            if job.json_schema is not None:
                schema = json.dumps(job.json_schema, allow_nan=False)
                grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, JSON_LAYOUT)
            elif job.regex is not None:
                grammar = llguidance.grammar_from("regex", job.regex)
            else:
                grammar = llguidance.grammar_from("grammar", job.grammar or "")
            matcher = llguidance.LLMatcher(self._tokens, grammar, log_level=0)
        except (TypeError, ValueError) as error:
            raise InvalidJob(f'"{field}" cannot be compiled: {error}') from None
        return Matcher(matcher, self._threads, self._tokens.vocab_size, field, generated)
