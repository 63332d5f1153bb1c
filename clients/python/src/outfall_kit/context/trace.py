"""Reads a W3C trace context from a record's headers, and writes the current one.

The kit has its own propagator, because the global one may be configured for another format.
"""

from collections.abc import Iterable

from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .headers import TRACEPARENT, TRACESTATE, Header

# A longer header is ignored. The standard allows 32 members of 513 characters, but asks only for 512 in all.
_MAX_HEADER_BYTES = 8192
_PROPAGATOR = TraceContextTextMapPropagator()


def with_trace_of(headers: Iterable[Header], context: Context) -> Context:
    """Returns `context` with the record's trace. A missing or malformed traceparent changes nothing."""
    carrier: dict[str, str] = {}
    for name, value in headers:
        if value and len(value) <= _MAX_HEADER_BYTES and name.lower() in (TRACEPARENT, TRACESTATE):
            carrier[name.lower()] = value.decode("latin-1")
    return _PROPAGATOR.extract(carrier, context) if TRACEPARENT in carrier else context


def current_trace_headers() -> dict[str, str]:
    """Returns the current span's traceparent and tracestate by name. Either one can be missing."""
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier)
    return carrier
