"""The client for asyncio. `Client` runs this same code on a loop of its own."""

import asyncio
import os
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, Self, Unpack, overload

from tokenspool.producer.client.affinity import with_affinity
from tokenspool.producer.client.consumer import AsyncConsumer
from tokenspool.producer.client.job_index import JobIndex
from tokenspool.producer.client.pooling import (
    EMBED_WINDOW,
    EmbedOptions,
    rerank_job,
    succeeded,
    take_embed_fields,
    vectors_of,
)
from tokenspool.producer.client.samples import samples
from tokenspool.producer.client.tenants import USAGE_DAYS, Tenants
from tokenspool.producer.client.wire.bulk import DEFAULT_WINDOW, Bulk
from tokenspool.producer.client.wire.link import Entries, Link
from tokenspool.producer.client.wire.seen import Seen
from tokenspool.producer.client.wire.streams import Streams
from tokenspool.schemas import ledger
from tokenspool.schemas.chunk import Chunk, Result, fold, refused
from tokenspool.schemas.codec import encode_job
from tokenspool.schemas.errors import (
    InvalidJob,
    JobFailed,
    JobTimeout,
    OutputChanged,
    SetupError,
    UnknownJob,
)
from tokenspool.schemas.job import Job
from tokenspool.schemas.ledger import Status
from tokenspool.schemas.ledger.keys import Cursor, pin_key, read_cursor
from tokenspool.schemas.ledger.overview import OVERVIEW, ModelOverview, read_overview
from tokenspool.schemas.ledger.reports import JobFilters, JobInfo, Retried, Usage
from tokenspool.schemas.pooling import AnyJob, in_bundles, parse_any_job
from tokenspool.schemas.submission import SingleSubmitOptions, SubmitOptions, check_options

DEFAULT_URL = "redis://localhost:6379"

JobLike = AnyJob | Mapping[str, Any]


def new_id() -> str:
    return os.urandom(16).hex()


class _Session:
    """What a client holds on one event loop."""

    def __init__(self, url: str, outage_timeout: float) -> None:
        self.link = Link(url, outage_timeout)
        self.streams = Streams(self.link)
        self.bulk = Bulk(self.link, new_id(), resumable=False)
        self.mapped: set[str] = set()  # Jobs of a `map`, which nobody else could collect.

    async def close(self) -> None:
        self.bulk.discard(self.mapped, cancel=True)
        await self.link.close(*self.streams.cleanup_calls(), *self.bulk.cleanup_calls())


class AsyncClient:
    """Submits jobs for `model` to the Redis at `url`. It connects when it is first used.

    Once connected, it rides out the loss of Redis for `patience` seconds, and then raises
    `RedisUnreachable`.
    """

    def __init__(
        self, url: str = DEFAULT_URL, model: str | None = None, *, patience: float = 60
    ) -> None:
        self.url = url
        self.model = model
        self._outage_timeout = patience
        # Connections belong to a loop, and another thread or a forked child has another loop.
        self._sessions: dict[asyncio.AbstractEventLoop, _Session] = {}

    async def submit(
        self,
        job: JobLike,
        *,
        id: str | None = None,
        model: str | None = None,
        **options: Unpack[SingleSubmitOptions],
    ) -> "AsyncHandle":
        """Queue a job. Submitting the same job under the same `id` again only finds the first.

        A chat has an `affinity` by default, made of its opening messages. "" gives it none.
        """
        handle = self.job(new_id() if id is None else id)
        job = _as_job(job)
        checked = with_affinity(check_options(options, single=True), job)
        call = ledger.submit(self._model(model), handle.id, encode_job(job), **checked)
        await self.link().call(call)
        return handle

    def job(self, id: str) -> "AsyncHandle":
        """A handle on a job that any process has submitted."""
        return AsyncHandle(self, id)

    async def map(
        self,
        jobs: Iterable[JobLike] | AsyncIterable[JobLike],
        *,
        model: str | None = None,
        window: int = DEFAULT_WINDOW,
        **options: Unpack[SubmitOptions],
    ) -> AsyncGenerator[Result, None]:
        """Results in the order of `jobs`, failed ones too, with at most `window` jobs read ahead.

        Each job is released. Closing the iterator early cancels those that are left. Unless `group`
        names one, the jobs are a group of their own, and take turns with other callers'.
        """
        ahead: deque[asyncio.Task[Result]] = deque()
        options = {"group": new_id(), **check_options(options)}
        try:
            async for job in jobs if isinstance(jobs, AsyncIterable) else _each(jobs):
                ahead.append(asyncio.create_task(self._run(job, model, options)))
                while ahead and (len(ahead) >= window or ahead[0].done()):
                    yield await ahead.popleft()
            while ahead:
                yield await ahead.popleft()
        finally:
            for task in ahead:
                task.cancel()
            await asyncio.gather(*ahead, return_exceptions=True)

    async def sample(
        self, job: JobLike, n: int, *, model: str | None = None, **options: Unpack[SubmitOptions]
    ) -> list[Result]:
        """`n` samples of one job, failed ones too. With a seed, they are the same every time."""
        if not isinstance(job := _as_job(job), Job):
            raise InvalidJob.about("kind", "must be generate for a job to have samples")
        jobs = samples(job, n)
        async with self._pinned(options) as pinned:
            return [result async for result in self.map(jobs, model=model, **pinned)]

    @overload
    async def embed(self, texts: str, **options: Unpack[EmbedOptions]) -> list[float]: ...  # type: ignore[overload-overlap]

    @overload
    async def embed(
        self, texts: Iterable[str], **options: Unpack[EmbedOptions]
    ) -> list[list[float]]: ...

    async def embed(self, texts: str | Iterable[str], **options: Any) -> list[Any]:
        """One text's vector, or a list of those of many, all from the same weights.

        Raises `JobFailed` for the first text that has none.
        """
        model, fields = options.pop("model", None), take_embed_fields(options)
        if isinstance(texts, str):
            job = {"kind": "embed", "input": texts, **fields}
            result = await self._run(job, model, check_options(options), brief=True)
            return succeeded(result).embedding or []
        vectors: list[list[float]] = []
        jobs = ({"kind": "embed", "inputs": bundle, **fields} for bundle in in_bundles(texts))
        async with (
            self._pinned(options) as pinned,
            aclosing(self.map(jobs, model=model, window=EMBED_WINDOW, **pinned)) as results,
        ):
            async for result in results:
                vectors += vectors_of(result, len(vectors))
        return vectors

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        model: str | None = None,
        **options: Unpack[SubmitOptions],
    ) -> list[float]:
        """Each document's score, in their order. Raises `JobFailed`."""
        job = rerank_job(query, documents, truncate)
        if not job["documents"]:  # As when a search has found nothing.
            return []
        result = await self._run(job, model, check_options(options), brief=True)
        return succeeded(result).scores or []

    def jobs(self, **filters: Unpack[JobFilters]) -> AsyncGenerator[JobInfo, None]:
        """Of any model: the queued and running jobs, oldest first, and then the failed ones."""
        return JobIndex(self.link(), filters).all()

    async def retry(self, **filters: Unpack[JobFilters]) -> Retried:
        """Queue the failed jobs that match again, under their ids. With no filter, all of them."""
        return await JobIndex(self.link(), filters).retry()

    async def cancel(self, **filters: Unpack[JobFilters]) -> int:
        """End the queued and running jobs that match, and return how many. It needs a filter."""
        return await JobIndex(self.link(), filters).cancel()

    async def usage(
        self, *, tenant: str | None = None, model: str | None = None, days: int = USAGE_DAYS
    ) -> list[Usage]:
        """Jobs and tokens by day, tenant and model. The last of the `days` is today, in UTC."""
        return await Tenants(self.link()).usage(tenant, model, days)

    async def consumer(
        self, notify: str, group: str, *, redeliver_after: float = 60
    ) -> AsyncConsumer:
        """Join a consumer group, to hear of the end of each job that has this `notify`."""
        check_options({"notify": notify, "group": group}, single=True)
        consumer = AsyncConsumer(self.link, notify, group, redeliver_after)
        await consumer.join()
        return consumer

    async def unpin(self, pin: str) -> None:
        """Forget which weights the jobs of this `pin` ran on. Redis does so after the retention."""
        await asyncio.shield(self.link().send(("DEL", pin_key(pin))))

    async def renew(self, caller: str, lease: float) -> None:
        """Keep this `caller`'s jobs from being cancelled for another `lease` seconds."""
        await self.link().call(ledger.call("renew", caller, lease))

    async def overview(self) -> dict[str, ModelOverview]:
        """The queue and the workers of each model that has either."""
        return read_overview(await self.link().call(OVERVIEW))

    async def served_models(self) -> list[str]:
        """The models that have had a worker within their retention time."""
        return sorted(name.decode() for name in await self.link().call(ledger.call("served")))

    async def expire_overdue(self) -> None:
        """End the queued jobs, of any model, that are past their `expires`. Workers do so too."""
        while await self.link().call(ledger.call("expire")):
            pass  # One call ends only so many.

    async def ping(self) -> None:
        """Raise what `submit` would, if Redis takes no job at all just now."""
        await self.link().call(ledger.call("accepting"))

    async def close(self) -> None:
        """Drop the connections. Submitted jobs go on, but for those of an unfinished `map`."""
        if session := self._sessions.pop(asyncio.get_running_loop(), None):
            await session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def link(self) -> Link:
        """This event loop's connections, for tokenspool's own use."""
        return self._session().link

    async def _run(
        self, job: JobLike, model: str | None, options: SubmitOptions, brief: bool = False
    ) -> Result:
        """One job, from submission to release. A `brief` one has one chunk, and is wanted now."""
        id, session, model = new_id(), self._session(), self._model(model)
        try:
            job = _as_job(job)
            payload = encode_job(job)
        except InvalidJob as error:
            return refused(id, error)
        session.mapped.add(id)
        try:
            run = session.bulk.run_brief if brief else session.bulk.run
            result = await run(model, id, payload, with_affinity(options, job))
        except asyncio.CancelledError:
            session.bulk.discard([id], cancel=True)
            raise
        finally:
            session.mapped.discard(id)
        releasing = session.bulk.discard([id], cancel=False)
        if not brief:
            await releasing
        return result

    @asynccontextmanager
    async def _pinned(self, options: Any) -> AsyncIterator[SubmitOptions]:
        """The options, with a pin that lasts for the block unless they have one."""
        own_pin = new_id()
        try:
            yield {**check_options(options), "pin": options.get("pin") or own_pin}
        finally:
            await self.unpin(own_pin)

    def _model(self, model: str | None) -> str:
        if not (chosen := model or self.model):
            raise SetupError("name a model, for the client or for this call: model=...")
        return str(chosen)

    def _session(self) -> _Session:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            for other in list(self._sessions):
                if other.is_closed():
                    self._sessions.pop(other, None)
            self._sessions[loop] = _Session(self.url, self._outage_timeout)
        return self._sessions[loop]


class AsyncHandle:
    """One job. It holds nothing but the id, so any number may exist, in any process."""

    def __init__(self, client: AsyncClient, id: str) -> None:
        self.id = str(id)
        self._client = client

    def __repr__(self) -> str:
        return f"<job {self.id!r}>"

    async def stream(
        self, after: Cursor = 0, timeout: float | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """The chunks after a chunk's `cursor` or `seq`. `timeout` limits each wait."""
        seen, (skipped, era) = Seen(self.id), read_cursor(after)
        async for entries in self._follow(timeout, in_all=False):
            if entries[0][0] == 1:
                seen.rewind()
            for seq, chunk in entries:
                new, own_era = seen.new_in(chunk), chunk.get("era", 0)
                if (seq == skipped and era not in (None, own_era)) or (
                    seq < skipped and "finish_reason" in chunk
                ):
                    raise OutputChanged(
                        f"job {self.id!r} has no chunk {after!r}, as when Redis has lost writes;"
                        " read the job again from its start"
                    )
                if seq >= skipped:
                    was_skipped, skipped = seq == skipped, 0  # Now it is lengths that count.
                    if new and not was_skipped:
                        yield Chunk.model_validate({**new, "seq": seq, "era": own_era})

    async def result(self, timeout: float | None = None) -> Result:
        """Wait for the job's end. Raises `JobFailed` if it ended with an error."""
        chunks: list[dict[str, Any]] = []
        async for entries in self._follow(timeout, in_all=True):
            chunks[entries[0][0] - 1 :] = (chunk for _, chunk in entries)
        result = fold(self.id, chunks)
        if result.error:
            raise JobFailed(result)
        return result

    async def status(self) -> Status:
        return await self._client.link().about("status", self.id)

    async def cancel(self) -> Status:
        """End the job, if it has not ended. Returns the status before."""
        return await self._client.link().about("cancel", self.id)

    async def retry(self) -> bool:
        """Queue the job again, from its start, if it has failed. Returns whether it had."""
        before = await self._client.link().call(ledger.call("retry", self.id))
        if before == b"unknown":
            raise UnknownJob(f"there is no job {self.id!r:.200}: never submitted, or expired")
        return bool(before == b"failed")

    async def release(self) -> Status:
        """Delete the job from Redis, if it is done. Returns the status before."""
        return await self._client.link().about("release", self.id)

    async def _follow(self, timeout: float | None, in_all: bool) -> AsyncGenerator[Entries, None]:
        """The job's entries as they come, up to its last. `timeout` is for each wait, or `in_all`.

        A cursor is stale if Redis has lost writes. So this starts again from the first entry after
        any new connection, and once more at the end, in case a proxy has hidden a failover.
        """
        connections, clock = self._client.link().connections, time.monotonic
        began, cursor, opened = clock(), 0, 0

        async def read(after: int) -> Entries:
            return await self._read(after, timeout, (clock() - began) * in_all, first=not after)

        while True:
            opened = opened if cursor else connections.opened
            entries = await read(cursor)
            if (
                not entries
                or entries[0][0] != cursor + 1
                or (cursor and connections.opened != opened)
            ):
                cursor = 0
                continue
            if cursor and "finish_reason" in entries[-1][1]:
                with suppress(UnknownJob):  # Another reader has had it all, and released it.
                    entries = await read(0)
            yield entries
            cursor, last = entries[-1]
            if "finish_reason" in last:
                return

    async def _read(
        self, after: int, timeout: float | None, spent: float = 0, first: bool = False
    ) -> Entries:
        """The next chunks, or none if the job is over."""
        session = self._client._session()
        try:
            async with asyncio.timeout(None if timeout is None else timeout - spent):
                entries = [] if first else await session.streams.read(self.id, after)
                while not entries:
                    status, entries = await session.link.look(self.id, after)
                    if status == "done":
                        break
                    entries = entries or await session.streams.read(self.id, after)
                return entries
        except TimeoutError:
            pass
        try:
            status, entries = await asyncio.wait_for(session.link.look(self.id, after), 2)
        except TimeoutError:
            raise JobTimeout(f"Redis has not answered about job {self.id!r}") from None
        if status == "done":
            return entries
        raise JobTimeout(f"job {self.id!r} is still {status} after {timeout:g} s", status)


def _as_job(job: JobLike) -> AnyJob:
    return job if isinstance(job, AnyJob) else parse_any_job(job)


async def _each(jobs: Iterable[JobLike]) -> AsyncGenerator[JobLike, None]:
    for job in jobs:
        yield job
        await asyncio.sleep(0)  # Lets the job be submitted before the next is made.
