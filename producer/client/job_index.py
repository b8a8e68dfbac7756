"""Listing, retrying and cancelling jobs by a filter. Each call to Redis covers only a few."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any

import msgpack

from tokenspool.producer.client.wire.link import Link
from tokenspool.schemas import ledger
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.ledger.failures import from_text
from tokenspool.schemas.ledger.reports import CheckedFilters, JobInfo, Retried

PAGE_JOBS = 1000


class JobIndex:
    def __init__(self, link: Link, filters: Mapping[str, object]) -> None:
        self._link = link
        self._filters = CheckedFilters.read(dict(filters)).model_dump(exclude_none=True)

    async def all(self) -> AsyncGenerator[JobInfo, None]:
        cursor: str | None = ""
        while cursor is not None:
            jobs, cursor = await self.page(PAGE_JOBS, cursor)
            for job in jobs:
                yield job

    async def page(self, limit: int, cursor: str = "") -> tuple[list[JobInfo], str | None]:
        """Up to `limit` jobs, and the cursor for more: an index's name, and a member of it."""
        state = self._filters.get("state")
        indexes = ["unfinished"] * (state != "failed") + ["failed"] * (state in (None, "failed"))
        index, _, after = (cursor or indexes[0]).partition(":")
        if index not in indexes:
            raise InvalidJob.about("after", 'must be the "next" of a page with the same filters')
        jobs: list[JobInfo] = []
        while len(jobs) < limit:
            page = await self._call("list_jobs", index=index, after=after, limit=limit - len(jobs))
            jobs += map(JobInfo.read, page["jobs"])
            if (after := page["after"]) is False:
                if index == indexes[-1]:
                    return jobs, None
                index, after = indexes[-1], ""
        return jobs, f"{index}:{after}"

    async def cancel(self) -> int:
        if not self._filters:
            raise InvalidJob("say which jobs to cancel: by state, group, tenant or model")
        if self._filters.get("state") == "failed":
            raise InvalidJob.about("state", "must be queued or running, to cancel")
        count, after = 0, None
        while after is not False:
            page = await self._call("cancel_jobs", index="unfinished", after=after)
            count, after = count + page["count"], page["after"]
        return count

    async def retry(self) -> Retried:
        if self._filters.get("state", "failed") != "failed":
            raise InvalidJob.about("state", "must be failed, to retry")
        count = refused = 0
        after = before = cause = None
        while after is not False:
            page = await self._call("retry_jobs", index="failed", after=after, before=before)
            count, refused = count + page["count"], refused + page["refused"]
            after, before, cause = page["after"], page["before"], cause or page.get("cause")
        return Retried(count, refused, cause and str(from_text(cause)))

    async def _call(self, function: str, **request: object) -> dict[str, Any]:
        # The msgpack in Redis predates `bin`.
        packed = msgpack.packb(self._filters | request, use_bin_type=False)
        page: dict[str, Any] = unpack_report(await self._link.call(ledger.call(function, packed)))
        return page


async def recent_failures(link: Link, tenant: str | None) -> list[dict[str, Any]]:
    """The latest first, released jobs too. Only one that can be retried has a `message`."""
    reply = await link.call(ledger.call("failures", tenant or ""))
    failures: list[dict[str, Any]] = unpack_report(reply)
    return failures


def unpack_report(reply: bytes) -> Any:
    """The ledger cuts a long error message short, perhaps inside a character."""
    return msgpack.unpackb(reply, unicode_errors="ignore")
