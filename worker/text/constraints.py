"""`json_schema`, `regex` and `grammar` as masks over the next token, by llguidance."""

import copy
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from threading import Event
from typing import Any, Self

import llguidance
import llguidance.hf
import llguidance.numpy
import numpy as np

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import CONSTRAINT_FIELDS, Job
from tokenspool.worker.kernels.ragged import Ints
from tokenspool.worker.kernels.slots import mask_words
from tokenspool.worker.text.grammars import compile_grammar, explain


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

    def __init__(self, matcher: llguidance.LLMatcher, field: str, masks: "MaskMaker") -> None:
        self._matcher, self._field, self._masks = matcher, field, masks
        [self.allowed] = masks([matcher])
        if problem := self._problem():
            raise InvalidJob(problem)

    @property
    def complete(self) -> bool:
        """Whether the output fits the constraint, and nothing but EOS could follow."""
        matcher = self._matcher
        return not matcher.is_error() and matcher.is_accepting() and self._masks.ends(self.allowed)

    def advance_all(self, constraints: list[Self], tokens: list[int]) -> list[str | None]:
        matchers = [each._matcher for each in constraints]
        for constraint, mask in zip(constraints, self._masks(matchers, tokens), strict=True):
            constraint.allowed = mask
        return [each._problem() for each in constraints]

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def skip(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)

    def _problem(self) -> str | None:
        matcher = self._matcher
        return explain(self._field, matcher.get_error()) if matcher.is_error() else None


class MaskMaker:
    """Masks as wide as the logits. A tokenizer may have more tokens, which cannot be drawn."""

    def __init__(self, tokens: llguidance.LLTokenizer, vocabulary: int) -> None:
        self._threads = llguidance.LLExecutor()
        self._words = mask_words(tokens.vocab_size)
        drawable = np.arange(32 * mask_words(vocabulary)) < vocabulary
        self._drawable = np.packbits(drawable, bitorder="little").view(np.int32)
        drawable[[id for id in tokens.eos_tokens if id < vocabulary]] = False
        self._not_eos = np.packbits(drawable, bitorder="little").view(np.int32)

    def __call__(self, matchers: list[llguidance.LLMatcher], tokens: Sequence[int] = ()) -> Ints:
        """A row for each matcher, after it has taken its token, if there are tokens."""
        masks = np.empty((len(matchers), self._words), np.int32)
        if len(matchers) == 1:
            if tokens:
                matchers[0].consume_token(tokens[0])
            llguidance.numpy.fill_next_token_bitmask(matchers[0], masks)
        else:
            self._threads.consume_token_par([*zip(matchers, tokens, strict=True)])
            rows = [(matcher, row) for row, matcher in enumerate(matchers)]
            llguidance.numpy.fill_next_token_bitmask_par(self._threads, rows, masks)
        masks = masks[:, : len(self._drawable)]
        masks[:, -1] &= self._drawable[-1]
        return masks

    def ends(self, mask: Ints) -> bool:
        return not (mask & self._not_eos).any()


class ConstraintCompiler:
    def __init__(self, tokenizer: Any, eos_ids: list[int], vocabulary: int) -> None:
        # This holds the GIL for half a second, so it cannot wait for the first job that needs it.
        self._tokens: llguidance.LLTokenizer | None = None
        size = max(vocabulary, max(tokenizer.get_vocab().values()) + 1)
        with suppress(ValueError):
            self._tokens = llguidance.hf.from_tokenizer(tokenizer, size, eos_ids or None)
            self._masks = MaskMaker(self._tokens, vocabulary)

    def __call__(self, job: Job, generated: list[int], cancelled: Event) -> Matcher | None:
        if (field := constraint_field(job)) is None:
            return None
        if self._tokens is None:
            raise InvalidJob(f'"{field}" is not available: llguidance cannot use this tokenizer')
        matcher = compile_grammar(job, field, self._tokens)
        for token in generated:  # In an ambiguous grammar, each may take a long time.
            if cancelled.is_set():
                raise CancelledError
            matcher.consume_token(token)
        return Matcher(matcher, field, self._masks)
