"""A job's constraint, enforced calls, budget and token filter, as masks over the next token."""

import copy
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from threading import Event
from typing import Any, Self

import llguidance
import llguidance.numpy
import numpy as np

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import Job
from tokenspool.worker.handoff import Assignment
from tokenspool.worker.text.constraints.budget import Budget, budget_for
from tokenspool.worker.text.constraints.call_grammars import compile_reply
from tokenspool.worker.text.constraints.grammars import compile_grammar, explain
from tokenspool.worker.text.constraints.token_filter import TokenFilter, filter_for
from tokenspool.worker.text.replies.reader import Reading
from tokenspool.worker.tokens import Mask, mask_words


class Matcher:
    """One job's place in its grammar, its budget for thinking and its token filter, if it has them.

    A matcher in error allows only EOS, which would pass for a normal ending. So each mask is
    computed as soon as its token is known, when an error can still fail the job.
    """

    def __init__(
        self,
        matcher: llguidance.LLMatcher | None,
        field: str,
        masks: "MaskMaker",
        budget: Budget | None = None,
        token_filter: TokenFilter | None = None,
    ) -> None:
        self._matcher, self._field, self._masks, self._budget = matcher, field, masks, budget
        self._filter = token_filter
        self.allowed = self._narrowed(masks([matcher])[0] if matcher else masks.anything)
        if problem := self._problem():
            raise InvalidJob(problem)

    @property
    def complete(self) -> bool:
        """Whether the output fits the constraint, and nothing but EOS could follow."""
        if not (matcher := self._matcher):
            return False
        return not matcher.is_error() and matcher.is_accepting() and self._masks.ends(self.allowed)

    def advance_all(self, constraints: list[Self], tokens: list[int]) -> list[str | None]:
        pairs = [*zip(constraints, tokens, strict=True)]
        if matchers := [each._matcher for each in constraints if each._matcher]:
            masks = iter(self._masks(matchers, [token for each, token in pairs if each._matcher]))
        for each, token in pairs:
            each._note([token])
            each.allowed = each._narrowed(next(masks) if each._matcher else self._masks.anything)
        return [each._problem() for each in constraints]

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher and self._matcher.deep_copy()
        twin._budget = self._budget and self._budget.copy()
        return twin

    def skip(self, tokens: list[int]) -> None:
        if self._matcher:
            self._matcher.consume_tokens(tokens)
        self._note(tokens)

    def _note(self, tokens: list[int]) -> None:
        if self._filter:
            self._filter = self._filter.after(tokens)
        if self._budget:
            for token in tokens:
                self._budget.take(token)

    def _narrowed(self, mask: Mask) -> Mask:
        """The grammar's mask, less what the budget or the filter rules out."""
        if self._budget and self._budget.forced is not None:
            return self._masks.only(self._budget.forced)
        if not self._filter:
            return mask
        filtered = mask & self._filter.allowed
        # When nothing else is left, an output that fits its grammar may end, even with no EOS id.
        return self._masks.eos_in(mask) if self._matcher and not filtered.any() else filtered

    def _problem(self) -> str | None:
        if self._matcher and self._matcher.is_error():
            return explain(self._field, self._matcher.get_error())
        if self._filter and not self.allowed.any():
            under = f' that "{self._field}" allows next' if self._matcher else ""
            return f'"{self._filter.field}" leaves no token{under}'
        return None


class MaskMaker:
    """Masks as wide as the logits. A tokenizer may have more tokens, which cannot be drawn."""

    def __init__(self, tokens: llguidance.LLTokenizer, vocabulary: int) -> None:
        self._threads = llguidance.LLExecutor()
        self._words = mask_words(tokens.vocab_size)
        drawable = np.arange(32 * mask_words(vocabulary)) < vocabulary
        self.anything: Mask = np.packbits(drawable, bitorder="little").view(np.int32)
        drawable[[id for id in tokens.eos_tokens if id < vocabulary]] = False
        self._not_eos = np.packbits(drawable, bitorder="little").view(np.int32)

    def __call__(self, matchers: list[llguidance.LLMatcher], tokens: Sequence[int] = ()) -> Mask:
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
        masks = masks[:, : len(self.anything)]
        masks[:, -1] &= self.anything[-1]
        return masks

    def only(self, token: int) -> Mask:
        mask = np.zeros_like(self.anything)
        mask.view(np.uint32)[token // 32] = 1 << token % 32
        return mask

    def eos_in(self, mask: Mask) -> Mask:
        return mask & ~self._not_eos

    def ends(self, mask: Mask) -> bool:
        return not (mask & self._not_eos).any()


class ConstraintCompiler:
    def __init__(self, tokenizer: Any, eos_ids: list[int], vocabulary: int) -> None:
        # This holds the GIL for half a second, so it cannot wait for the first job that needs it.
        self._tokens: llguidance.LLTokenizer | None = None
        size = max(vocabulary, max(tokenizer.get_vocab().values()) + 1)
        tokenizer("")  # This turns off any truncation or padding that its files ask for.
        described = tokenizer.backend_tokenizer.to_str()
        with suppress(ValueError):
            self._tokens = llguidance.LLTokenizer(
                described, size, eos_ids or tokenizer.eos_token_id
            )
            self._masks = MaskMaker(self._tokens, vocabulary)
            added, is_special = tokenizer.get_added_vocab(), self._tokens.is_special_token
            self._by_id = {name: id for name, id in added.items() if is_special(id)}

    def __call__(
        self, job: Job, assignment: Assignment, cancelled: Event, reading: Reading | None
    ) -> Matcher | None:
        field = reading.enforced_by if reading else job.constraint
        asked = {
            "reasoning_budget": reading and reading.budget is not None,
            "allowed_token_ids": job.allowed_token_ids,
            "bad_words": job.bad_words,
        }
        if not (named := field or next(filter(asked.get, asked), None)):
            return None
        if (tokens := self._tokens) is None:
            raise InvalidJob(f'"{named}" is not available: llguidance cannot use this tokenizer')
        matcher = None
        if field and reading:
            matcher = compile_reply(job, reading, tokens, self._by_id)
        elif field:
            matcher = compile_grammar(job, field, assignment.format, tokens)
        budget = reading and budget_for(reading, tokens)
        for token in assignment.token_ids:  # In an ambiguous grammar, each may take a long time.
            if cancelled.is_set():
                raise CancelledError
            if matcher:
                matcher.consume_token(token)
            if budget:
                budget.take(token)
        if token_filter := filter_for(job, tokens, self._masks.anything):
            token_filter = token_filter.after(assignment.token_ids)
        return Matcher(matcher, named, self._masks, budget, token_filter)
