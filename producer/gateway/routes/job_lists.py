"""The routes for many jobs at once, and for usage. A tenant's key reaches only its own."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from tokenspool.producer.client.job_index import JobIndex
from tokenspool.producer.client.tenants import USAGE_DAYS
from tokenspool.producer.gateway.access import access_of
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.transport import json_response
from tokenspool.schemas.errors import ApiError
from tokenspool.schemas.faults import Body
from tokenspool.schemas.ledger.reports import CheckedFilters
from tokenspool.schemas.submission import Name, TenantName


class JobPage(CheckedFilters):
    limit: int = Field(default=100, ge=1, le=1000)
    after: str = Field(default="", max_length=2048, description='The "next" of the last page.')


class UsageQuery(Body):
    tenant: TenantName | None = Field(default=None, description="For an admin.")
    model: Name | None = None
    days: int = Field(default=USAGE_DAYS, ge=1, le=USAGE_DAYS, description="1 is today, in UTC.")


def job_list_routes(queue: QueueClient) -> APIRouter:
    router = APIRouter()

    def index(http: Request, filters: CheckedFilters) -> JobIndex:
        given = filters.model_dump(include={*CheckedFilters.model_fields})
        tenant = access_of(http).whose(filters.tenant)
        return JobIndex(queue.client.link(), given | {"tenant": tenant})

    @router.get("/jobs")
    async def list_jobs(http: Request) -> Response:
        page, access = JobPage.read(_filled(http)), access_of(http)
        jobs, cursor = await index(http, page).page(page.limit, page.after)
        shown = [job.as_json() | {"id": access.unscoped(job.id)} for job in jobs]
        for job in () if access.admin else shown:
            job.pop("worker", None)  # It names a host.
        return json_response({"jobs": shown, "next": cursor})

    @router.delete("/jobs")
    async def cancel_jobs(http: Request) -> Response:
        if not (filters := await _strict_filters(http)).model_fields_set:
            raise ApiError("say which jobs to cancel: by state, group, tenant or model")
        return json_response({"cancelled": await index(http, filters).cancel()})

    @router.post("/jobs/retry")
    async def retry_jobs(http: Request) -> Response:
        count, refused, cause = await index(http, await _strict_filters(http)).retry()
        return json_response({"retried": count, "refused": refused, "cause": cause})

    @router.get("/usage")
    async def get_usage(http: Request) -> Response:
        asked = UsageQuery.read(_filled(http))
        tenant = access_of(http).whose(asked.tenant)
        rows = await queue.tenants.usage(tenant, asked.model, asked.days)
        return json_response({"usage": [*map(asdict, rows)]})

    return router


def _filled(http: Request) -> dict[str, Any]:
    """A form sends its empty fields too."""
    return {name: value for name, value in http.query_params.items() if value}


async def _strict_filters(http: Request) -> CheckedFilters:
    """A filter that was passed over would change more jobs than the caller meant."""
    async for part in http.stream():
        if part.strip() not in (b"", b"{}"):
            raise ApiError("the filters go in the URL, as in ?group=NAME, and not in a body")
    if len(http.query_params.multi_items()) > len(http.query_params):
        raise ApiError("a filter was given twice, and takes one value")
    return CheckedFilters.read(dict(http.query_params))
