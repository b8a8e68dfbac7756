"""How the queues stand: `/queues` for the page, and `/metrics` for Prometheus."""

from typing import Any

from fastapi import APIRouter, Response

from tokenspool.producer.gateway.metrics import MEDIA_TYPE, GatewayMetrics
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.transport import json_response
from tokenspool.schemas.errors import TokenspoolError
from tokenspool.schemas.ledger.overview import ModelOverview


def queue_routes(redis: QueueClient, metrics: GatewayMetrics) -> APIRouter:
    router = APIRouter()

    @router.get("/queues")
    async def list_queues() -> Response:
        names, overview = await redis.models(), await redis.client.overview()
        queues = [overview.get(name) or ModelOverview(name) for name in names]
        return json_response({"queues": list(map(_described, queues))})

    @router.get("/metrics")
    async def get_metrics() -> Response:
        try:
            idle = {name: ModelOverview(name) for name in await redis.models()}
            queues = idle | await redis.client.overview()
        except TokenspoolError:  # No value is better than a zero, to an autoscaler.
            queues = {}
        return Response(metrics.text(queues.values()), media_type=MEDIA_TYPE)

    return router


def _described(queue: ModelOverview) -> dict[str, Any]:
    said = [each.chat_template for each in queue.workers]
    return {
        "model": queue.model,
        "workers": sum(worker.ready for worker in queue.workers),
        "queued": sum(queue.queued.values()) + queue.resuming,
        "running": queue.running,
        "chat_template": all(said) if said else None,
    }
