"""OpenTelemetry for producers and workers. We import none of it until tracing is asked for."""

import logging
import os
import sys
from contextvars import ContextVar
from typing import TYPE_CHECKING

from tokenspool.schemas.errors import SetupError

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

logger = logging.getLogger(__name__)

# The `traceparent` header of the request at hand. A gateway that makes no spans still passes it on.
callers_traceparent: ContextVar[str | None] = ContextVar("traceparent", default=None)

_API = "opentelemetry.trace"  # A process that has not imported it has no span and no provider.
_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_PROTOCOLS = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


def current_traceparent() -> str | None:
    """The W3C trace context for a job that is submitted now."""
    api = sys.modules.get(_API)
    return (api and traceparent_of(api.get_current_span())) or callers_traceparent.get()


def traceparent_of(span: "Span") -> str | None:
    ids = span.get_span_context()
    return (
        f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}" if ids.is_valid else None
    )


def start_tracing(service: str) -> "Tracer | None":
    """The tracer of a worker or a gateway, or None if tracing is off.

    A provider that is set up already, as by `opentelemetry-instrument`, is used as it is.
    """
    api = sys.modules.get(_API)
    if api and not isinstance(api.get_tracer_provider(), api.ProxyTracerProvider):
        tracer: Tracer = api.get_tracer(service)
        return tracer
    if not any(map(os.environ.get, _ENDPOINTS)) or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    try:
        return _exporting_tracer(service)
    except ModuleNotFoundError:
        # Clusters set the endpoint for every container, so this must not keep one from starting.
        logger.warning('an OTLP endpoint is set, but traces need the "tracing" extra')
        return None


def _exporting_tracer(service: str) -> "Tracer":
    """The SDK reads its other settings from the environment, and sends its last spans at exit."""
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    protocol = next(filter(None, map(os.environ.get, _PROTOCOLS)), "http/protobuf")
    if protocol != "http/protobuf":
        raise SetupError(
            f"traces are sent as http/protobuf, not {protocol!r:.40}; set"
            f" {_PROTOCOLS[0]} to that, and the endpoint to the collector's HTTP port"
        )
    resource = Resource.create({SERVICE_NAME: service}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider.get_tracer(service)
