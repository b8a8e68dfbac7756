"""`reasoning_budget`: once the thinking has used it up, the only tokens allowed close it."""

import copy
from typing import Self

import llguidance

from tokenspool.worker.text.replies.reader import Reading
from tokenspool.worker.text.replies.scanner import Scanner
from tokenspool.worker.text.replies.syntaxes import HARMONY_FINAL, HARMONY_START


class Budget:
    def __init__(self, scanner: Scanner, tokens: int, closing: list[int]) -> None:
        self._scanner, self._tokens, self._closing = scanner, tokens, tuple(closing)
        self._forced = self._closing if self._is_spent() else ()

    @property
    def forced(self) -> int | None:
        """The token that must come next, if one must."""
        return self._forced[0] if self._forced else None

    def take(self, token: int) -> None:
        self._scanner.feed(token)
        self._forced = self._forced[1:] or (self._closing if self._is_spent() else ())

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._scanner = copy.copy(self._scanner)
        return twin

    def _is_spent(self) -> bool:
        return self._scanner.thinking and self._scanner.reasoning_tokens >= self._tokens


def budget_for(reading: Reading, tokens: llguidance.LLTokenizer) -> Budget | None:
    thinking = reading.syntax.thinking
    if reading.budget is None or thinking is None:
        return None
    closing = [thinking.close]
    # A model that is cut short is led on to its answer, unless a grammar will see to that.
    if not reading.enforced_by and reading.syntax.family == "harmony":
        closing += [HARMONY_START, "<|channel|>" if reading.offer.functions else HARMONY_FINAL]
    elif not reading.enforced_by:
        closing.append(thinking.gap)
    ids = [id for text in closing for id in tokens.tokenize_str(text, parse_special=True)]
    return Budget(copy.copy(reading.scanner), reading.budget, ids)
