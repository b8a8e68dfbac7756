"""Feeding one batch: its lines become jobs, a window at a time, and their answers go to the store.

A job's id is made of the batch's and the line's, and submitting it again only finds it. So a feed
can be stopped at any moment, and the next one goes on with the jobs that this one left.
"""

import asyncio
import logging
import tempfile
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing
from typing import IO, Any, NamedTuple

from tokenspool.producer.client.affinity import with_affinity
from tokenspool.producer.client.wire.bulk import Bulk
from tokenspool.producer.gateway.batches.headroom import STORAGE_SHARE, Headroom
from tokenspool.producer.gateway.batches.lines import Line, read_lines
from tokenspool.producer.gateway.batches.records import BatchRecord, stored_form
from tokenspool.producer.gateway.batches.store import PART_BYTES, LineAnswer, Store
from tokenspool.producer.openai.batch_lines import read_batch_line
from tokenspool.producer.openai.errors import printable
from tokenspool.producer.openai.request import Translation
from tokenspool.producer.openai.targets import Target, target_of
from tokenspool.schemas import ledger
from tokenspool.schemas.chunk import Result, fold, refused
from tokenspool.schemas.codec import encode_job
from tokenspool.schemas.errors import ApiError, InvalidJob, JobConflict, QuotaExceeded, RedisFull
from tokenspool.schemas.ledger import keys
from tokenspool.schemas.submission import SubmitOptions

log = logging.getLogger(__name__)

WINDOW_BYTES = 16 * 2**20  # Of the jobs in flight. Their lines take a few times that in memory.
ERRORS_SHOWN = 10
QUOTA_SECONDS = 3
_LINES_PER_TURN = 16  # Then the event loop gets a turn, for the requests that people wait on.

_WAITING_FOR_ROOM = ApiError(
    f"Redis is {STORAGE_SHARE:.0%} full, and the rest is left for other requests; the batch goes on"
    " once files are deleted or maxmemory is raised",
    "storage_full",
)

ServedModels = Callable[[], Awaitable[Collection[str]]]


class _Work(NamedTuple):
    """A line that is ready to run."""

    line: Line
    request: Translation[Any]
    sent: Translation[Any]  # The same, with an adapter moved from the model's name to the jobs.
    payloads: dict[str, bytes]  # By job id.


class Feed:
    def __init__(self, store: Store, batch: BatchRecord, served_models: ServedModels) -> None:
        self._store, self._batch, self._served_models = store, batch, served_models
        self._bulk = Bulk(store.link, batch.id, format=batch.format)
        self._headroom = Headroom(store.link)
        # Answers that are not recorded yet, each with its line's jobs.
        self._answers: asyncio.Queue[tuple[LineAnswer, dict[str, bytes]]] = asyncio.Queue()
        # A line is in the window from when it is read until its answer is recorded.
        self._window_jobs = self._window_bytes = 0
        self._window_shrank = asyncio.Event()
        self._is_explained = bool(batch.errors)  # Whether the batch says that it is waiting.
        self._over_quota = 0  # Jobs that wait for their tenant's next day.

    async def run(self) -> None:
        """Until the batch ends. If Redis has lost some answers, it is left to the next feed."""
        id = self._batch.id
        with tempfile.TemporaryFile() as file:
            try:
                await self._fetch_input(file)
                if self._batch.total is None and not await self._validate(file):
                    return
            except ApiError as error:
                await self._store.finish(id, [error_entry(error)])
                return
            except UnicodeError as error:  # Bad UTF-16, in which no line's end can be trusted.
                cause = ApiError(f"{error}; save the file as UTF-8", "invalid_json_line")
                await self._store.finish(id, [error_entry(cause)])
                return
            await self._answer_lines(file)
        await self._store.link.send(*self._bulk.cleanup_calls(), ("DEL", keys.pin_key(id)))
        await self._store.finish(id)

    async def _fetch_input(self, file: IO[bytes]) -> None:
        async for part in self._store.content(self._batch.input_file_id, self._batch.input_bytes):
            file.write(part)

    async def _validate(self, file: IO[bytes]) -> bool:
        """A bad line costs only itself, but a batch with no good line fails as a whole."""
        batch, served = self._batch, await self._served_models()

        def find(model: str) -> Target | None:
            target = target_of(model, served)
            return target if target and target.is_among(batch.allowed_models or None) else None

        total, models, errors = 0, set[str](), list[dict[str, Any]]()
        with closing(read_lines(file, batch.endpoint, find)) as lines:
            for total, line in enumerate(lines, 1):
                if total > batch.max_lines:
                    limit = f"{batch.max_lines:,} requests (--max-batch-lines)"
                    raise ApiError(f"the file has over {limit}; split it", "too_many_lines")
                if line.target:
                    models.add(stored_form(line.target))
                elif line.fault and len(errors) < ERRORS_SHOWN:
                    errors.append(error_entry(line.fault, line.number))
                if total % _LINES_PER_TURN == 0:
                    await asyncio.sleep(0)
        if not total:
            raise ApiError("the file has no lines", "empty_file")
        if not models:
            await self._store.finish(batch.id, errors)
            return False
        started = await self._store.start(batch.id, total, models)
        self._batch = started or batch
        return started is not None

    async def _answer_lines(self, file: IO[bytes]) -> None:
        async with asyncio.TaskGroup() as running:
            recording = running.create_task(self._record_answers())
            await self._start_lines(file, running)
            await self._until(lambda: not self._window_jobs)
            recording.cancel()
        await self._explain(None)

    async def _start_lines(self, file: IO[bytes], running: asyncio.TaskGroup) -> None:
        batch, answered = self._batch, await self._store.answered(self._batch.id)
        # Every feed starts lines in order, so only this many unanswered ones can have jobs already.
        may_have_jobs = batch.window
        with closing(read_lines(file, batch.endpoint, batch.targets.get)) as lines:
            for line in lines:
                if line.position % _LINES_PER_TURN == 0:
                    await asyncio.sleep(0)
                if _has_bit(answered, line.position):
                    continue
                await self._until(self._has_room)
                if not batch.ending:
                    await self._wait_for_headroom()
                may_have_jobs -= 1
                try:
                    work = self._prepare(line, may_have_jobs >= 0)
                except InvalidJob as error:
                    self._resize_window({}, 1)
                    self._answers.put_nowait((line.failure(error), {}))
                else:
                    self._resize_window(work.payloads, 1)
                    running.create_task(self._answer(work))

    def _prepare(self, line: Line, may_have_jobs: bool) -> _Work:
        if line.fault:
            raise line.fault
        if self._batch.ending and not may_have_jobs:
            raise self._not_run()
        batch = self._batch
        defaults = {"reasoning": True} if batch.reasoning else {}
        # The pin keeps all its lines on the same weights.
        options: SubmitOptions = {"pin": batch.id, "tenant": batch.tenant}
        request = read_batch_line(line.row, None, defaults, options, batch.format)
        assert line.target
        sent = request.sent_to(line.target)
        payloads = {
            f"{batch.id}-{line.number}-{index}": encode_job(job, batch.format)
            for index, job in enumerate(sent.jobs)
        }
        return _Work(line, request, sent, payloads)

    async def _wait_for_headroom(self) -> None:
        while self._window_jobs >= await self._headroom.lines():
            if self._window_jobs:
                self._window_shrank.clear()
                await self._window_shrank.wait()
            else:
                await self._explain(_WAITING_FOR_ROOM)
                await asyncio.sleep(1)
        if not self._over_quota:
            await self._explain(None)

    async def _explain(self, cause: ApiError | None) -> None:
        if self._is_explained != bool(cause):
            self._is_explained = bool(cause)
            if cause:
                log.warning("%s waits: %s", self._batch.id, cause)
            await self._store.explain(self._batch.id, [error_entry(cause)] if cause else None)

    def _has_room(self) -> bool:
        return self._window_jobs < self._batch.window and self._window_bytes < WINDOW_BYTES

    async def _until(self, window_allows: Callable[[], bool]) -> None:
        while not window_allows():
            self._window_shrank.clear()
            await self._window_shrank.wait()

    def _resize_window(self, payloads: dict[str, bytes], sign: int) -> None:
        self._window_jobs += sign * max(len(payloads), 1)
        self._window_bytes += sign * sum(map(len, payloads.values()))

    async def _answer(self, work: _Work) -> None:
        line, request, sent, payloads = work
        async with asyncio.TaskGroup() as jobs:
            tasks = [
                jobs.create_task(
                    self._stop_job(id) if self._batch.ending else self._run_job(sent, id, payload)
                )
                for id, payload in payloads.items()
            ]
        results = [result for task in tasks if (result := task.result())]
        if len(results) < len(tasks):
            answer = line.failure(self._not_run())
        elif getattr(request.jobs[0], "logprobs", False) or results[1:]:  # It can be slow to write.
            answer = await asyncio.to_thread(line.answer, request, results)
        else:
            answer = line.answer(request, results)
        self._answers.put_nowait((answer, payloads))

    async def _run_job(self, request: Translation[Any], id: str, payload: bytes) -> Result:
        options = with_affinity(request.options, request.jobs[0])
        while True:
            try:
                return await self._bulk.run(request.model, id, payload, options)
            except JobConflict:  # A gateway of another version made other bytes of this line.
                await self._bulk.discard([id], cancel=True)
            except RedisFull:
                await asyncio.sleep(1)
            except QuotaExceeded as error:
                await self._wait_for_quota(error)
            except InvalidJob as error:  # Its tenant may no longer use the model.
                return refused(id, error)

    async def _wait_for_quota(self, error: QuotaExceeded) -> None:
        """Until the day ends, or the limit is raised. The line that waited then tries again."""
        self._over_quota += 1
        await self._explain(ApiError(f"{error}; the batch goes on then", "quota_exceeded"))
        await asyncio.sleep(QUOTA_SECONDS)
        self._over_quota -= 1

    async def _stop_job(self, id: str) -> Result | None:
        """Its result, if it had come to its end."""
        link = self._store.link
        if await link.call(ledger.call("cancel", id)) != b"done":
            return None
        result = fold(id, [chunk for _, chunk in await link.read(id)])
        return None if result.finish_reason in (None, "cancelled") else result

    def _not_run(self) -> ApiError:
        how = "was cancelled" if self._batch.ending == "cancelled" else "expired"
        return ApiError(f"the batch {how} before this line was done", f"batch_{self._batch.ending}")

    async def _record_answers(self) -> None:
        """Whatever is answered during one call to Redis goes into the next."""
        while True:
            taken = [await self._answers.get()]
            size = len(taken[0][0].text)
            while size < PART_BYTES and not self._answers.empty():
                taken.append(self._answers.get_nowait())
                size += len(taken[-1][0].text)
            job_ids = [id for _, payloads in taken for id in payloads]
            await self._store.record(self._batch.id, [answer for answer, _ in taken], job_ids)
            for answer, payloads in taken:
                self._headroom.answered(len(answer.text) + sum(map(len, payloads.values())))
                self._resize_window(payloads, -1)
            self._window_shrank.set()


def error_entry(error: InvalidJob, line: int | None = None) -> dict[str, Any]:
    """For the `errors` of a batch that fails."""
    return {
        "code": error.code,
        "message": printable(str(error)),
        "param": error.field,
        "line": line,
    }


def _has_bit(bits: bytes, position: int) -> bool:
    byte, bit = divmod(position, 8)
    return byte < len(bits) and bool(bits[byte] & 0x80 >> bit)
