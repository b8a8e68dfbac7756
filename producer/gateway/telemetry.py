"""What every request leaves behind: an id, its metrics and, if tracing is on, a span."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from http import HTTPMethod

from opentelemetry.context import Context
from opentelemetry.propagate import extract
from opentelemetry.trace import SpanKind, StatusCode, Tracer, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenspool.producer.gateway.metrics import GatewayMetrics
from tokenspool.producer.gateway.transport import is_anthropics
from tokenspool.schemas.tracing import callers_traceparent, traceparent_of

log = logging.getLogger(__name__)

REQUEST_ID = "x-request-id"
_PLAIN_ID = re.compile(r"[A-Za-z0-9_.:/=+-]{1,128}")  # Safe in a header and in a line of a log.
_W3C = TraceContextTextMapPropagator()
_UNTRACED = ("/health", "/metrics")  # Machines ask for these every few seconds.
_LEFT = 499  # As nginx counts a caller who leaves before the answer begins.


@dataclass(slots=True)
class _Exchange:
    scope: Scope
    id: str
    status: int = _LEFT

    # A caller must not be able to make up a label's value, or the metrics would grow without end.

    @property
    def method(self) -> str:
        method: str = self.scope["method"]
        return method if method in HTTPMethod.__members__ else "other"

    @property
    def route(self) -> str:
        """Like /jobs/{id}. It is known once the request has been routed."""
        return str(self.scope["route"].path if "route" in self.scope else "other")


class TelemetryMiddleware:
    """It stands outside the whole application, so that it also sees refusals and crashes."""

    def __init__(self, app: ASGIApp, metrics: GatewayMetrics, tracer: Tracer | None) -> None:
        self._app, self._metrics, self._tracer = app, metrics, tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, began = Headers(scope=scope), time.perf_counter()
        exchange = _Exchange(scope, _request_id(headers))

        async def watched_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                names = [REQUEST_ID, "request-id"] if is_anthropics(scope) else [REQUEST_ID]
                ids = [(name.encode(), exchange.id.encode()) for name in names]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        callers_traceparent.set(_traceparent(headers))
        tracer = None if scope["path"] in _UNTRACED else self._tracer
        self._metrics.open.inc()
        try:
            with _span(tracer, exchange) if tracer else nullcontext():
                await self._app(scope, receive, watched_send)
        finally:
            self._metrics.open.dec()
            self._record(exchange, time.perf_counter() - began)

    def _record(self, exchange: _Exchange, seconds: float) -> None:
        method, route = exchange.method, exchange.route
        self._metrics.requests.labels(method, route, exchange.status).inc()
        self._metrics.seconds.labels(method, route).observe(seconds)
        if exchange.status == 500:
            log.error("request %s, %s %s, got a 500", exchange.id, method, route)


def _request_id(headers: Headers) -> str:
    given = headers.get(REQUEST_ID, "")
    return given if _PLAIN_ID.fullmatch(given) else f"req_{os.urandom(16).hex()}"


def _traceparent(headers: Headers) -> str | None:
    """W3C has a header that is not valid ignored, where the ledger would refuse the job."""
    return traceparent_of(get_current_span(_W3C.extract(headers, Context())))


@contextmanager
def _span(tracer: Tracer, exchange: _Exchange) -> Iterator[None]:
    """It holds neither the URL, which may have a job's token, nor any exception's message."""
    with tracer.start_as_current_span(
        exchange.method,
        extract(Headers(scope=exchange.scope), Context()),
        SpanKind.SERVER,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield
        finally:
            span.update_name(f"{exchange.method} {exchange.route}")
            span.set_attributes(
                {
                    "http.request.method": exchange.method,
                    "http.route": exchange.route,
                    "http.response.status_code": exchange.status,
                    "tokenspool.request_id": exchange.id,
                }
            )
            if exchange.status >= 500:
                span.set_status(StatusCode.ERROR)
