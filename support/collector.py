"""An OTLP collector on loopback. It keeps the spans that OpenTelemetry's exporter sends it."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.stack import wait_until


class Collector:
    def __init__(self):
        self.spans, self.bodies = spans, bodies = [], []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                bodies.append(body := self.rfile.read(int(self.headers["Content-Length"])))
                spans.extend(_spans(ExportTraceServiceRequest.FromString(body)))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def traced(self, command, **variables):
        """The command, set to send its spans here without delay."""
        ours = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_BSP_SCHEDULE_DELAY": 20}
        return ("env", *(f"{name}={value}" for name, value in (ours | variables).items()), *command)

    def find(self, **wanted):
        return [span for span in self.spans if wanted.items() <= vars(span).items()]

    def wait_for(self, **wanted):
        """The only such span."""
        [span] = wait_until(lambda: self.find(**wanted))
        return span

    def children(self, parent):
        return sorted(self.find(trace=parent.trace, parent=parent.id), key=lambda span: span.start)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def _spans(request):
    for source in request.resource_spans:
        for span in (span for scope in source.scope_spans for span in scope.spans):
            yield SimpleNamespace(
                service=_attributes(source.resource)["service.name"],
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start=span.start_time_unix_nano,
                end=span.end_time_unix_nano,
                attributes=_attributes(span),
                events=[event.name for event in span.events],
                failed=span.status.code == span.status.STATUS_CODE_ERROR,
            )


def _attributes(holder):
    return {each.key: _value(each.value) for each in holder.attributes}


def _value(value):
    kind = value.WhichOneof("value")
    return (
        [*map(_value, value.array_value.values)] if kind == "array_value" else getattr(value, kind)
    )
