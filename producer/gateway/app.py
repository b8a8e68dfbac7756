"""The gateway as an ASGI application."""

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from tokenspool.producer.gateway.auth import AuthMiddleware
from tokenspool.producer.gateway.batches.feeder import Feeder
from tokenspool.producer.gateway.failures import as_api_error
from tokenspool.producer.gateway.metrics import GatewayMetrics
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.routes.batches import batch_routes, file_routes
from tokenspool.producer.gateway.routes.jobs import job_routes
from tokenspool.producer.gateway.routes.openai import openai_routes
from tokenspool.producer.gateway.routes.page import PAGE_FILES, page_routes
from tokenspool.producer.gateway.routes.queues import queue_routes
from tokenspool.producer.gateway.settings import GatewaySettings
from tokenspool.producer.gateway.telemetry import REQUEST_ID, TelemetryMiddleware
from tokenspool.producer.gateway.transport import error_response, json_response, quiet_departures
from tokenspool.schemas.errors import TokenspoolError
from tokenspool.schemas.tracing import start_tracing


def create_app(queue: QueueClient, feeder: Feeder, settings: GatewaySettings) -> ASGIApp:
    metrics = GatewayMetrics()
    # FastAPI's own spans would repeat ours, and hold the token in a job's `events` URL.
    app = FastAPI(openapi_url=None, telemetry={"tracing": False})
    app.include_router(openai_routes(queue, {"reasoning": True} if settings.reasoning else {}))
    app.include_router(job_routes(queue, settings.api_key))
    app.include_router(file_routes(feeder))
    app.include_router(batch_routes(feeder, settings.reasoning))
    app.include_router(queue_routes(queue, metrics))
    app.include_router(page_routes())

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        await queue.check()
        return json_response({"status": "ok"})

    # Starlette logs what reaches the handler of `Exception`, and nothing else.
    for kind in (TokenspoolError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)
    app.add_middleware(quiet_departures)
    app.add_middleware(AuthMiddleware, settings, open_paths={*PAGE_FILES, "/health"})
    if settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID],
        )
    return TelemetryMiddleware(app, metrics, start_tracing("tokenspool-gateway"))


async def _answer_error(_: Request, error: Exception) -> Response:
    return error_response(as_api_error(error))
