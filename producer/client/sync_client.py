"""The client for ordinary code. Each method waits for `AsyncClient`'s, on a background loop."""

import asyncio
import os
import selectors
import threading
from collections import deque
from collections.abc import AsyncIterator, Coroutine, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeVar, Unpack, overload

from tokenspool.producer.client.async_client import (
    DEFAULT_URL,
    AsyncClient,
    AsyncHandle,
    JobLike,
    new_id,
)
from tokenspool.producer.client.consumer import AsyncConsumer
from tokenspool.producer.client.job_index import PAGE_JOBS, JobIndex
from tokenspool.producer.client.pooling import EmbedOptions
from tokenspool.producer.client.tenants import USAGE_DAYS
from tokenspool.producer.client.wire.bulk import DEFAULT_WINDOW
from tokenspool.schemas.chunk import Chunk, Result
from tokenspool.schemas.ledger import Status
from tokenspool.schemas.ledger.keys import Cursor
from tokenspool.schemas.ledger.overview import ModelOverview
from tokenspool.schemas.ledger.reports import JobFilters, JobInfo, Notice, Retried, Usage
from tokenspool.schemas.submission import SingleSubmitOptions, SubmitOptions, check_options

T = TypeVar("T")


class Client:
    """Submits jobs for `model` to the Redis at `url`. Threads and forked children may share it.

    Once connected, it rides out the loss of Redis for `patience` seconds, and then raises
    `RedisUnreachable`.
    """

    def __init__(
        self, url: str = DEFAULT_URL, model: str | None = None, *, patience: float = 60
    ) -> None:
        self._async = AsyncClient(url, model, patience=patience)

    @property
    def url(self) -> str:
        return self._async.url

    @property
    def model(self) -> str | None:
        return self._async.model

    def submit(
        self,
        job: JobLike,
        *,
        id: str | None = None,
        model: str | None = None,
        **options: Unpack[SingleSubmitOptions],
    ) -> "Handle":
        """Queue a job. Submitting the same job under the same `id` again only finds the first.

        A chat has an `affinity` by default, made of its opening messages. "" gives it none.
        """
        return Handle(_wait(self._async.submit(job, id=id, model=model, **options)))

    def job(self, id: str) -> "Handle":
        """A handle on a job that any process has submitted."""
        return Handle(self._async.job(id))

    def map(
        self,
        jobs: Iterable[JobLike],
        *,
        model: str | None = None,
        window: int = DEFAULT_WINDOW,
        **options: Unpack[SubmitOptions],
    ) -> Generator[Result, None, None]:
        """Results in the order of `jobs`, failed ones too, with at most `window` jobs read ahead.

        Each job is released. Closing the iterator early cancels those that are left. Unless `group`
        names one, the jobs are a group of their own, and take turns with other callers'.
        """
        # `jobs` is read in the caller's thread: it may block, or be tied to that thread.
        ahead: deque[Future[Result]] = deque()
        options = {"group": new_id(), **check_options(options)}
        try:
            for job in jobs:
                ahead.append(_start(self._async._run(job, model, options)))
                while ahead and (len(ahead) >= window or ahead[0].done()):
                    yield _finish(ahead.popleft())
            while ahead:
                yield _finish(ahead.popleft())
        finally:
            for future in ahead:
                future.cancel()

    def sample(
        self, job: JobLike, n: int, *, model: str | None = None, **options: Unpack[SubmitOptions]
    ) -> list[Result]:
        """`n` samples of one job, failed ones too. With a seed, they are the same every time."""
        return _wait(self._async.sample(job, n, model=model, **options))

    @overload
    def embed(self, texts: str, **options: Unpack[EmbedOptions]) -> list[float]: ...  # type: ignore[overload-overlap]

    @overload
    def embed(self, texts: Iterable[str], **options: Unpack[EmbedOptions]) -> list[list[float]]: ...

    def embed(self, texts: str | Iterable[str], **options: Any) -> list[Any]:
        """One text's vector, or a list of those of many, all from the same weights.

        Raises `JobFailed` for the first text that has none.
        """
        return _wait(self._async.embed(texts if isinstance(texts, str) else [*texts], **options))

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        model: str | None = None,
        **options: Unpack[SubmitOptions],
    ) -> list[float]:
        """Each document's score, in their order. Raises `JobFailed`."""
        listed = documents if isinstance(documents, str) else [*documents]
        return _wait(self._async.rerank(query, listed, truncate=truncate, model=model, **options))

    def jobs(self, **filters: Unpack[JobFilters]) -> Iterator[JobInfo]:
        """Of any model: the queued and running jobs, oldest first, and then the failed ones."""

        async def page(cursor: str) -> tuple[list[JobInfo], str | None]:
            return await JobIndex(self._async.link(), filters).page(PAGE_JOBS, cursor)

        cursor: str | None = ""
        while cursor is not None:
            jobs, cursor = _wait(page(cursor))
            yield from jobs

    def retry(self, **filters: Unpack[JobFilters]) -> Retried:
        """Queue the failed jobs that match again, under their ids. With no filter, all of them."""
        return _wait(self._async.retry(**filters))

    def cancel(self, **filters: Unpack[JobFilters]) -> int:
        """End the queued and running jobs that match, and return how many. It needs a filter."""
        return _wait(self._async.cancel(**filters))

    def usage(
        self, *, tenant: str | None = None, model: str | None = None, days: int = USAGE_DAYS
    ) -> list[Usage]:
        """Jobs and tokens by day, tenant and model. The last of the `days` is today, in UTC."""
        return _wait(self._async.usage(tenant=tenant, model=model, days=days))

    def consumer(self, notify: str, group: str, *, redeliver_after: float = 60) -> "Consumer":
        """Join a consumer group, to hear of the end of each job that has this `notify`."""
        return Consumer(_wait(self._async.consumer(notify, group, redeliver_after=redeliver_after)))

    def unpin(self, pin: str) -> None:
        """Forget which weights the jobs of this `pin` ran on. Redis does so after the retention."""
        _wait(self._async.unpin(pin))

    def renew(self, caller: str, lease: float) -> None:
        """Keep this `caller`'s jobs from being cancelled for another `lease` seconds."""
        _wait(self._async.renew(caller, lease))

    def overview(self) -> dict[str, ModelOverview]:
        """The queue and the workers of each model that has either."""
        return _wait(self._async.overview())

    def served_models(self) -> list[str]:
        """The models that have had a worker within their retention time."""
        return _wait(self._async.served_models())

    def expire_overdue(self) -> None:
        """End the queued jobs, of any model, that are past their `expires`. Workers do so too."""
        _wait(self._async.expire_overdue())

    def ping(self) -> None:
        """Raise what `submit` would, if Redis takes no job at all just now."""
        _wait(self._async.ping())

    def close(self) -> None:
        """Drop the connections. Submitted jobs go on, but for those of an unfinished `map`."""
        _wait(self._async.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Handle:
    """One job. It holds nothing but the id, so any number may exist, in any process."""

    def __init__(self, handle: AsyncHandle) -> None:
        self.id = handle.id
        self._async = handle

    def __repr__(self) -> str:
        return repr(self._async)

    def stream(self, after: Cursor = 0, timeout: float | None = None) -> Iterator[Chunk]:
        """The chunks after a chunk's `cursor` or `seq`. `timeout` limits each wait."""
        return _each(self._async.stream(after, timeout))

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the job's end. Raises `JobFailed` if it ended with an error."""
        return _wait(self._async.result(timeout))

    def status(self) -> Status:
        return _wait(self._async.status())

    def cancel(self) -> Status:
        """End the job, if it has not ended. Returns the status before."""
        return _wait(self._async.cancel())

    def retry(self) -> bool:
        """Queue the job again, from its start, if it has failed. Returns whether it had."""
        return _wait(self._async.retry())

    def release(self) -> Status:
        """Delete the job from Redis, if it is done. Returns the status before."""
        return _wait(self._async.release())


class Consumer:
    """Each notice goes to one of the group's consumers, and again if it is not acknowledged."""

    def __init__(self, consumer: AsyncConsumer) -> None:
        self._async = consumer

    def notices(self, timeout: float | None = None) -> Iterator[Notice]:
        """As they come. It ends once there has been none for `timeout` seconds."""
        return _each(self._async.notices(timeout))

    def ack(self, notice: Notice) -> None:
        """Say that the notice has been dealt with. Until then, Redis keeps its job."""
        _wait(self._async.ack(notice))


_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process: a fork leaves threads behind.


def _loop() -> asyncio.AbstractEventLoop:
    if (pid := os.getpid()) not in _loops:
        # A forked child would share an epoll with its parent, and could unregister its sockets.
        loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name="tokenspool", daemon=True).start()
        else:
            loop.close()
    return _loops[pid]


def _start(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


def _finish(future: Future[T]) -> T:
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, so that the work does not go on unseen.


def _wait(work: Coroutine[Any, Any, T]) -> T:
    return _finish(_start(work))


def _each(items: AsyncIterator[T]) -> Generator[T, None, None]:
    async def next_item() -> T | None:
        return await anext(items, None)

    while (item := _wait(next_item())) is not None:
        yield item
