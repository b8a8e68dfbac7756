"""The gateway as an ASGI application."""

import functools

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from tokenspool.producer.gateway.auth import AuthMiddleware
from tokenspool.producer.gateway.batches.feeder import Feeder
from tokenspool.producer.gateway.failures import as_api_error, no_route
from tokenspool.producer.gateway.metrics import GatewayMetrics
from tokenspool.producer.gateway.openapi import describe
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.responses.background import Background
from tokenspool.producer.gateway.routes.anthropic import anthropic_routes
from tokenspool.producer.gateway.routes.batches import batch_routes, file_routes
from tokenspool.producer.gateway.routes.job_lists import job_list_routes
from tokenspool.producer.gateway.routes.jobs import job_routes
from tokenspool.producer.gateway.routes.openai import openai_routes
from tokenspool.producer.gateway.routes.page import PAGE_FILES, page_routes
from tokenspool.producer.gateway.routes.queues import queue_routes
from tokenspool.producer.gateway.routes.responses import response_routes
from tokenspool.producer.gateway.routes.tokens import token_routes
from tokenspool.producer.gateway.settings import GatewaySettings
from tokenspool.producer.gateway.telemetry import REQUEST_ID, TelemetryMiddleware
from tokenspool.producer.gateway.transport import error_response, json_response, quiet_departures
from tokenspool.schemas.errors import TokenspoolError
from tokenspool.schemas.tracing import start_tracing


def create_app(
    queue: QueueClient, feeder: Feeder, background: Background, settings: GatewaySettings
) -> ASGIApp:
    metrics = GatewayMetrics()
    app = FastAPI(
        openapi_url=None,
        generate_unique_id_function=lambda route: route.name,
        # FastAPI's own spans would repeat ours, and hold the token in a job's `events` URL.
        telemetry={"tracing": False},
    )
    defaults = {"reasoning": True} if settings.reasoning else {}
    app.include_router(openai_routes(queue, defaults))
    app.include_router(response_routes(queue, background, defaults))
    app.include_router(anthropic_routes(queue, defaults))
    app.include_router(token_routes(queue))
    app.include_router(job_routes(queue))
    app.include_router(job_list_routes(queue))
    app.include_router(file_routes(feeder))
    app.include_router(batch_routes(feeder, settings.reasoning))
    app.include_router(queue_routes(queue, metrics))
    app.include_router(page_routes())

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        await queue.check()
        return json_response({"status": "ok"})

    description = functools.cache(lambda: describe(app))

    @app.get("/openapi.json")
    async def get_openapi() -> Response:
        return json_response(description())

    @app.exception_handler(404)
    async def answer_no_route(http: Request, _: Exception) -> Response:
        return error_response(no_route(http.scope["path"], app.openapi()["paths"]), http.scope)

    # Starlette logs what reaches the handler of `Exception`, and nothing else.
    for kind in (TokenspoolError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)
    app.add_middleware(quiet_departures)
    app.add_middleware(AuthMiddleware, queue, settings, open_paths={*PAGE_FILES, "/health"})
    if settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID, "Retry-After"],
        )
    return TelemetryMiddleware(app, metrics, start_tracing("tokenspool-gateway"))


async def _answer_error(http: Request, error: Exception) -> Response:
    return error_response(as_api_error(error), http.scope)
