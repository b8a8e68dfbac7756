"""Rows on their way to a worker. Texts to embed travel many to a job, and other rows alone."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from tokenspool.producer.run.rows import Answer, NativeRow, Row, output_of, payload
from tokenspool.schemas.chunk import Result, base64_of
from tokenspool.schemas.pooling import CHARACTERS_PER_JOB, EmbedJob

# A job fails as a whole with these, though one of its texts may be the cause.
_PERHAPS_ONE_TEXT = ("engine_failed", "too_many_attempts")


class PendingRow(NamedTuple):
    """A row that has no answer yet."""

    position: int
    row: Row
    key: str
    ids: list[str]  # The same after a restart, which is how a run finds its jobs again.
    size: int  # The bytes that the row holds while it is in flight.


class Bundle(NamedTuple):
    """One row and its jobs, or several rows and their one job."""

    rows: list[PendingRow]
    ids: list[str]
    payloads: list[bytes]

    @classmethod
    def of(cls, rows: list[PendingRow]) -> Self:
        first = rows[0]
        if len(rows) == 1:
            return cls(rows, first.ids, first.row.payloads)
        texts = [single.input for each in rows if (single := _single_text(each))]
        job = first.row.jobs[0].model_copy(update={"input": None, "inputs": texts})
        members = hashlib.sha256("".join(each.ids[0] for each in rows).encode()).hexdigest()
        return cls(rows, [f"{first.ids[0]}.{members[:16]}"], [payload(job)])

    @property
    def model(self) -> str | None:
        return self.rows[0].row.model

    @property
    def places(self) -> int:
        """How much of the window it takes."""
        return sum(len(each.ids) for each in self.rows)

    @property
    def size(self) -> int:
        return sum(each.size for each in self.rows)

    def must_split(self, results: Sequence[Result]) -> bool:
        error = results[0].error
        return len(self.rows) > 1 and error is not None and error.code in _PERHAPS_ONE_TEXT

    def answers(self, results: Sequence[Result]) -> list[Answer]:
        """What each row would have had from jobs of its own."""
        row, result = self.rows[0].row, results[0]
        if len(self.rows) == 1 or not (result.embeddings and result.input_tokens):
            return [row.answer(results)] * len(self.rows)
        common = output_of(row.jobs[0], result, but={"embeddings", "input_tokens", "input_errors"})
        errors = result.input_errors or [None] * len(self.rows)
        return [
            {"finish_reason": "error", "error": error.model_dump()}
            if error
            else common | {"prompt_tokens": tokens, "embedding": base64_of(vector or ())}
            for vector, tokens, error in zip(
                result.embeddings, result.input_tokens, errors, strict=True
            )
        ]


def bundled(rows: Iterable[PendingRow | None], most: int) -> Iterator[Bundle | None]:
    """None stays None. Bundles end at fixed positions, so a resumed run makes the same jobs."""
    held: list[PendingRow] = []
    sort: Any = None  # What the rows that are held have in common.
    characters = 0
    for pending in rows:
        if pending is None:
            yield None
        elif job := _single_text(pending):
            own = pending.position // most, vars(job) | {"input": None}
            characters += len(job.input or "")
            if held and (own != sort or characters > CHARACTERS_PER_JOB):
                yield Bundle.of(held)
                held, characters = [], len(job.input or "")
            held.append(pending)
            sort = own
        else:
            if held:
                yield Bundle.of(held)
                held, characters = [], 0
            yield Bundle.of([pending])
    if held:
        yield Bundle.of(held)


def _single_text(pending: PendingRow) -> EmbedJob | None:
    job = pending.row.jobs[0]
    return job if isinstance(pending.row, NativeRow) and isinstance(job, EmbedJob) else None
