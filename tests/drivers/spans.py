"""Installs the OpenTelemetry SDK for a driver. README.md describes DRIVER_SPANS."""

import json
import os

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider


class SpanFile(SpanProcessor):
    def __init__(self, path):
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)

    def on_end(self, span):
        line = {
            "name": span.name,
            "kind": span.kind.name,
            "trace_id": trace.format_trace_id(span.context.trace_id),
            "span_id": trace.format_span_id(span.context.span_id),
            "parent_id": span.parent and trace.format_span_id(span.parent.span_id),
            "is_error": span.status.status_code is trace.StatusCode.ERROR,
            "attributes": dict(span.attributes),
        }
        os.write(self._file, f"{json.dumps(line)}\n".encode())


def install(path):
    provider = TracerProvider()
    provider.add_span_processor(SpanFile(path))
    trace.set_tracer_provider(provider)
