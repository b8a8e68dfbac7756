"""Running a file's rows: through a bounded window, into the journal, and out in order."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable, Iterator

from tokenspool.producer.client.wire.bulk import Bulk
from tokenspool.producer.client.wire.link import Link
from tokenspool.producer.run.bundles import Bundle, PendingRow, bundled
from tokenspool.producer.run.judging import judged
from tokenspool.producer.run.progress import Progress
from tokenspool.producer.run.rows import Answer, Row, endings, failure, limit_of, with_fields
from tokenspool.producer.run.writers.output import Output, other_results
from tokenspool.producer.run.writers.table_file import Layout
from tokenspool.producer.terminal import no_worker, tell
from tokenspool.schemas.chunk import AdapterInfo, ModelInfo, Result, is_same_fingerprint
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.ledger.overview import OVERVIEW, read_overview
from tokenspool.schemas.pooling import TEXTS_PER_JOB

WINDOW_BYTES = 64 * 2**20
TICK = 1.0
WORKER_CHECK_TICKS = 10
ROWS_PER_TURN = 64  # Read between two looks at Redis.


class FileRun:
    def __init__(
        self,
        output: Output,
        progress: Progress,
        window: int,
        retry_failed: bool,
        parse: bool,
        layout: Layout | None,
    ) -> None:
        """With `parse`, a row with a schema gains `parsed`. `layout` has that column's type."""
        self._parse, self._layout = parse, layout
        self._output = output
        self._journal = output.journal
        self._progress = progress
        self._window = window
        self._retry_failed = retry_failed
        self._in_flight: dict[int, Bundle] = {}  # By the position of its first row.
        self._places = self._bytes = 0
        self._row_finished = asyncio.Event()
        self._unserved: set[str] = set()
        self._inherited: set[str] = set()  # Unfinished jobs that an earlier run has left.
        self._resumable = self._journal.path is not None

    def sift(self, rows: Iterable[Row]) -> Iterator[PendingRow | None]:
        """Write the rows that need no worker, giving None for each, and give the others."""
        for position, row in enumerate(rows):
            if row.refusal:
                self._write(position, row, row.refusal)
                yield None
                continue
            key = self._journal.key(row.digest())
            offset = self._journal.find(key)
            answer = self._journal.read(offset) if offset else None
            answer = answer or self._needed_no_cut(row, key)
            if self._retry_failed:
                answer = answer or self._stopped_sooner(row, key)
                if answer and self._judged(row, answer).get("error"):
                    answer = None
            if answer:
                self._write(position, row, answer, resumed=True)
                yield None
            else:
                # A retry needs new ids, or it could find the failed jobs.
                prefix = f"{self._journal.run}.{key}.{offset or 0}"
                ids = [f"{prefix}.{i}" for i in range(len(row.jobs))]
                yield PendingRow(position, row, key, ids, row.shrink())

    def _twin_answer(self, row: Row, key: str, **fields: object) -> Answer | None:
        """The answer that an earlier run gave this row, when it had these fields."""
        twin = with_fields(row, self._journal.format, **fields)
        offset = self._journal.find_twin(key, twin.digest())
        return self._journal.read(offset) if offset else None

    def _needed_no_cut(self, row: Row, key: str) -> Answer | None:
        """The row's answer from before it had `truncate`, if it succeeded without that."""
        if not (self._journal.had_answers and getattr(row.jobs[0], "truncate", False)):
            return None
        answer = self._twin_answer(row, key, truncate=False)
        return answer if answer and not answer.get("error") else None

    def _stopped_sooner(self, row: Row, key: str) -> Answer | None:
        """The row's answer under a smaller `max_tokens`, if it ended by itself within that."""
        max_tokens = limit_of(row)
        for limit in sorted(self._journal.limits, reverse=True):
            if max_tokens is not None and limit >= max_tokens:
                continue
            answer = self._twin_answer(row, key, max_tokens=limit)
            if answer and all(each.get("finish_reason") == "stop" for each in endings(answer)):
                # Under its new key too, so that the next run finds it without --retry-failed.
                self._journal.note_limit(max_tokens)
                self._journal.append(key=key, answer=answer, jobs=[])
                return answer
        return None

    async def run(
        self, pending_rows: Iterable[PendingRow | None], link: Link, only_model: str | None
    ) -> None:
        """`only_model` is that of a private worker; no other can ever be served."""
        journal = self._journal
        bulk = Bulk(link, journal.run, resumable=self._resumable, format=journal.format)
        try:
            self._inherited = {*await bulk.unfinished()}
            async with asyncio.TaskGroup() as tasks:
                background = list(
                    map(tasks.create_task, (self._report(link), self._maintain(link, bulk)))
                )
                bundles = bundled(pending_rows, min(self._window, TEXTS_PER_JOB))
                for count, bundle in enumerate(bundles, 1):
                    if bundle and only_model not in (None, bundle.model):
                        cause = f"the private worker serves {only_model!r}, not {bundle.model!r}"
                        for position, row, *_ in bundle.rows:
                            self._write(position, row, failure("model_not_found", cause))
                    elif bundle:
                        await self._admit(bundle, bulk)
                        tasks.create_task(self._see_through(bundle, bulk))
                    if count % ROWS_PER_TURN == 0:
                        await asyncio.sleep(0)
                self._cancel_strays(bulk)
                while self._in_flight:
                    await self._wait_for_a_row()
                for task in background:
                    task.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            try:
                if not self._resumable:
                    bulk.discard(self._ids_in_flight(), cancel=True)
                if link.lost_at is None:
                    # If this fails, the next run releases them.
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._release(bulk), 10)
            finally:
                await link.close(*bulk.cleanup_calls())

    def _cancel_strays(self, bulk: Bulk) -> None:
        """An interrupted run leaves its jobs to go on. They were for its first rows that had no
        answer, so any that a full window does not hold are for rows that have changed."""
        if self._inherited:
            bulk.discard(self._inherited - self._ids_in_flight(), cancel=True)
            self._inherited = set()

    def _ids_in_flight(self) -> set[str]:
        return {id for bundle in self._in_flight.values() for id in bundle.ids}

    async def _admit(self, bundle: Bundle, bulk: Bulk) -> None:
        places, size = bundle.places, bundle.size
        while self._in_flight and (
            self._places + places > self._window or self._bytes + size > WINDOW_BYTES
        ):
            self._cancel_strays(bulk)
            await self._wait_for_a_row()
        self._in_flight[bundle.rows[0].position] = bundle
        self._places += places
        self._bytes += size

    async def _wait_for_a_row(self) -> None:
        self._row_finished.clear()
        await self._row_finished.wait()

    async def _see_through(self, bundle: Bundle, bulk: Bulk) -> None:
        answers = await self._answers(bundle, bulk)
        ids = bundle.ids
        self._journal.note_limit(limit_of(bundle.rows[0].row))
        for pending, answer in zip(bundle.rows, answers, strict=True):
            self._journal.append(key=pending.key, answer=answer, jobs=ids)
            ids = []
        del self._in_flight[bundle.rows[0].position]
        self._places -= bundle.places
        self._bytes -= bundle.size
        self._row_finished.set()
        for pending, answer in zip(bundle.rows, answers, strict=True):
            self._write(pending.position, pending.row, answer)

    async def _answers(self, bundle: Bundle, bulk: Bulk) -> list[Answer]:
        runs = [self._run_job(bundle, index, bulk) for index in range(len(bundle.ids))]
        try:
            results = [await runs[0]] if len(runs) == 1 else await asyncio.gather(*runs)
        except InvalidJob as error:
            self._progress.ran(len(bundle.rows), 0)
            return [failure(error.code, str(error))] * len(bundle.rows)
        if bundle.must_split(results):
            singles = [Bundle.of([pending]) for pending in bundle.rows]
            bundle.ids.extend(id for single in singles for id in single.ids)  # To be released too.
            answers = await asyncio.gather(*(self._answers(single, bulk) for single in singles))
            return [answer for [answer] in answers]
        for result in results:
            if result.model:
                self.keep_to(result.model)
        self._progress.ran(len(bundle.rows), sum(each.completion_tokens or 0 for each in results))
        return bundle.answers(results)

    async def _run_job(self, bundle: Bundle, index: int, bulk: Bulk) -> Result:
        if bundle.model is None:
            raise InvalidJob("this row names no model; give one with --model")
        options = bundle.rows[0].row.options
        return await bulk.run(bundle.model, bundle.ids[index], bundle.payloads[index], options)

    def keep_to(self, model: ModelInfo) -> None:
        """Refuse a model that is not the one whose answers are in the journal."""
        if model.name not in self._journal.models:
            self._journal.append(model=model.model_dump(exclude={"adapter"}))
        known = self._journal.models[model.name]
        same_weights = is_same_fingerprint(known["fingerprint"], model.fingerprint)
        if not (same_weights and known["dtype"] == model.dtype):
            self._resumable = False  # What is in flight may be the wrong model's too.
            whose = (
                f"of {model.name!r} with fingerprint {known['fingerprint']} in {known['dtype']}, "
                f"but a worker has {model.fingerprint} in {model.dtype}"
            )
            if same_weights:
                whose += f" (with --dtype {known['dtype']}, it resumes them)"
            raise other_results(self._journal, whose)
        if adapter := model.adapter:
            self._keep_to_version(model.name, adapter)

    def _keep_to_version(self, model: str, adapter: AdapterInfo) -> None:
        if (model, adapter.name) not in self._journal.adapters:
            self._journal.append(adapter={"model": model, **adapter.model_dump()})
        if (known := self._journal.adapters[model, adapter.name]) != adapter.fingerprint:
            self._resumable = False
            versions = f"with fingerprint {known}, but it now has {adapter.fingerprint}"
            raise other_results(self._journal, f"of the adapter {adapter.name!r} {versions}")

    def _write(self, position: int, row: Row, answer: Answer, resumed: bool = False) -> None:
        if row.jobs:
            answer = self._judged(row, answer)
        self._output.put(position, row.line(answer))
        self._progress.count(row.place, answer, resumed)

    def _judged(self, row: Row, answer: Answer) -> Answer:
        """The journal keeps what the model wrote, so a run may resume with or without `parse`."""
        column = self._layout.parsed if self._layout else "json"
        return judged(row.jobs[0], answer, self._parse, column)

    async def _report(self, link: Link) -> None:
        lost = False
        while True:
            await asyncio.sleep(TICK)
            was_lost, lost = lost, time.monotonic() - (link.lost_at or math.inf) > TICK
            if lost != was_lost:
                tell("warning: Redis does not answer; waiting" if lost else "Redis is back")
            self._progress.tick()

    async def _maintain(self, link: Link, bulk: Bulk) -> None:
        while True:
            await self._check_workers(link)
            for _ in range(WORKER_CHECK_TICKS):
                await asyncio.sleep(TICK)
                await self._release(bulk)

    async def _release(self, bulk: Bulk) -> None:
        """Redis forgets a result only once it is on the disk."""
        if self._journal.unreleased:
            mark = self._journal.size
            ids = [id for _, ids in self._journal.unreleased for id in ids]
            self._journal.sync()
            replies = await bulk.discard(ids, cancel=False)
            if not any(isinstance(reply, Exception) for reply in replies):
                self._journal.append(released=mark)

    async def _check_workers(self, link: Link) -> None:
        """Warn, once each time, of a model that rows are waiting for and no worker serves."""
        overview = read_overview(await link.call(OVERVIEW))
        served = {name for name, model in overview.items() if model.workers}
        unserved = {str(bundle.model) for bundle in self._in_flight.values()} - served
        for model in sorted(unserved - self._unserved):
            tell(no_worker(model, served))
        self._unserved = unserved
