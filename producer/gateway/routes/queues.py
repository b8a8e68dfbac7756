"""How the fleet stands: `/queues` and `/fleet/state` for the pages, `/metrics` for Prometheus.

The queues hold every tenant's jobs, so only an admin is told their lengths.
"""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response

from tokenspool.producer.client.job_index import recent_failures
from tokenspool.producer.gateway.access import Access, access_of
from tokenspool.producer.gateway.metrics import MEDIA_TYPE, GatewayMetrics
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.transport import json_response
from tokenspool.producer.openai.targets import Target
from tokenspool.schemas.errors import TokenspoolError
from tokenspool.schemas.ledger.overview import ModelOverview


def queue_routes(queue: QueueClient, metrics: GatewayMetrics) -> APIRouter:
    router = APIRouter()

    async def all_queues() -> dict[str, ModelOverview]:
        idle = {name: ModelOverview(name) for name in await queue.models()}
        return idle | await queue.client.overview()

    @router.get("/queues")
    async def list_queues(http: Request) -> Response:
        access, overview = access_of(http), await queue.client.overview()
        queues = [overview.get(name) or ModelOverview(name) for name in await queue.models(access)]
        return json_response({"queues": [_described(each, access) for each in queues]})

    @router.get("/fleet/state")
    async def get_fleet(http: Request) -> Response:
        access = access_of(http)
        failures = await recent_failures(queue.client.link(), access.owner)
        state: dict[str, Any] = {
            "admin": access.admin,
            "failures": [each | {"id": access.unscoped(each["id"])} for each in failures],
        }
        if access.owner:
            tenants, served = [access.owner], await queue.models(access)
            queues = (each for name, each in (await all_queues()).items() if name in served)
            state["queues"] = [_described(each, access) for each in queues]
        else:
            tenants = await queue.tenants.names()
            state["queues"] = [*map(asdict, (await all_queues()).values())]
        state["tenants"] = await queue.tenants.standing(tenants)
        return json_response(state)

    @router.get("/metrics")
    async def get_metrics(http: Request) -> Response:
        access_of(http).require_admin()
        try:
            queues = await all_queues()
        except TokenspoolError:  # No value is better than a zero, to an autoscaler.
            queues = {}
        return Response(metrics.text(queues.values()), media_type=MEDIA_TYPE)

    return router


def _described(queue: ModelOverview, access: Access) -> dict[str, Any]:
    adapters = {name for each in queue.workers for name in each.adapters}
    said = [each.chat_template for each in queue.workers]
    return {
        "model": queue.model,
        "kind": next((each.kind for each in queue.workers), None),
        "workers": sum(worker.ready for worker in queue.workers),
        "queued": sum(queue.queued.values()) + queue.resuming if access.admin else None,
        "running": queue.running if access.admin else None,
        "chat_template": all(said) if said else None,
        "images": any(each.images for each in queue.workers),
        "adapters": sorted(each for each in adapters if access.may_use(Target(queue.model, each))),
    }
