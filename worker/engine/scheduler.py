"""Which tokens of which sequences the next step runs."""

from collections import deque
from dataclasses import dataclass, field

from tokenspool.worker.engine.pages import PagePool
from tokenspool.worker.engine.sequence import Sequence, Span


@dataclass(slots=True)
class _Step:
    """The spans chosen so far, and what is left of the two budgets."""

    tokens: int
    logit_rows: int
    spans: list[Span] = field(default_factory=list)

    @property
    def full(self) -> bool:
        return not (self.tokens and self.logit_rows)


class Scheduler:
    """First come, first served, under one budget of tokens and one of logit rows.

    The second keeps a long scored prompt from ever having all its logits at once.
    """

    def __init__(self, pool: PagePool, step_tokens: int, logit_rows: int) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.starved = False  # The first waiting sequence lacks pages.
        self.preemptions = 0
        self._budgets = step_tokens, logit_rows

    def schedule(self) -> list[Span]:
        step, preemptions = _Step(*self._budgets), self.preemptions
        suspect = next((s for s in self.running if s.computed < s.alone_until), None)
        for sequence in [suspect] if suspect else self.running:
            if not step.full and sequence.runnable and self._make_room(sequence):
                self._take(sequence, step)

        self.starved = self.preemptions > preemptions
        while self.waiting and not (step.full or self.starved or suspect):
            sequence = self.waiting[0]
            if sequence.alone_until and step.spans:
                self.starved = True
            elif self.pool.admit(sequence):
                self.running.append(self.waiting.popleft())
                self._take(sequence, step)
                suspect = sequence if sequence.alone_until else None
            else:
                self.starved = True
        return step.spans

    def launched(self, spans: list[Span]) -> None:
        for span in spans:
            sequence = span.sequence
            sequence.computed, sequence.lender = span.end, None
            self.pool.lend(span)
            sequence.in_flight += span.draws
            if span.end >= sequence.alone_until:
                sequence.alone_until = 0
            if span.closes:
                sequence.unscored = None
            elif span.scored:
                sequence.unscored = span.scored.stop + 1

    def isolate(self, spans: list[Span]) -> None:
        """After a failed step, run each of its sequences alone, to find the one at fault."""
        self.pool.forget_prefixes()  # Some of them were never computed.
        for span in reversed(spans):
            if not span.sequence.finished:
                self._preempt(span.sequence)
                span.sequence.alone_until = span.end

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self.pool.release(sequence)

    def _take(self, sequence: Sequence, step: _Step) -> None:
        within_rows = sequence.first_logit_row + step.logit_rows - sequence.computed
        span = Span.next_of(sequence, min(sequence.runnable, step.tokens, within_rows))
        self.pool.share(sequence, span.end)
        step.spans.append(span)
        step.tokens -= span.end - span.start
        step.logit_rows -= span.logit_rows

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt the youngest sequences until this one has its pages, or is itself preempted."""
        while sequence.pages and not self.pool.grow(sequence):
            self._preempt(self.running[-1])
        return bool(sequence.pages)

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens, and later computes again what the prefix cache has lost by then."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
