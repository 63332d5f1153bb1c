"""The span in which a handler runs. It follows OpenTelemetry's conventions for messaging.

A span never holds a record's key or value, or the text of an error, which can quote them.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.context import attach, detach, get_current

from ..event import Event
from . import baggage
from .headers import read
from .trace import with_trace_of

_TRACER = trace.get_tracer("outfall_kit")


def has_sdk() -> bool:
    """Whether the application has installed a tracer provider that can record spans."""
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


@contextmanager
def process_span(event: Event, group: str) -> Iterator[None]:
    """Makes the event's baggage current, together with a new span in the event's trace.

    Without an SDK there is no new span, and the event's own trace context passes through unchanged.
    """
    members = read(event.headers)
    context = with_trace_of(event.headers, baggage.context_of(members) if members else get_current())
    span: trace.Span = trace.INVALID_SPAN
    if has_sdk():
        name = f"process {event.topic}"
        span = _TRACER.start_span(name, context, trace.SpanKind.CONSUMER, _attributes(event, group))
    # A disabled SDK can return an invalid span, which must not hide the event's trace.
    if span.get_span_context().is_valid:
        context = trace.set_span_in_context(span, context)
    token = attach(context)
    try:
        yield
    except Exception as error:
        span.set_status(trace.StatusCode.ERROR)
        span.set_attribute("error.type", _qualified_name(type(error)))
        raise
    finally:
        detach(token)
        span.end()


def _attributes(event: Event, group: str) -> dict[str, str | int]:
    attributes: dict[str, str | int] = {
        "messaging.system": "kafka",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": event.topic,
        "messaging.destination.partition.id": str(event.partition),
        "messaging.kafka.offset": event.offset,
        "messaging.consumer.group.name": group,
    }
    if event_id := event.id:
        attributes["messaging.message.id"] = event_id
    return attributes


def _qualified_name(kind: type) -> str:
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
