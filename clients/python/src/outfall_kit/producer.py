"""Passes the routing key and the trace on to records that a service sends to Kafka itself."""

from collections.abc import Iterable, Mapping
from typing import Any

from confluent_kafka import Producer

from .context import baggage
from .context.headers import (
    BAGGAGE,
    ROUTING_KEY,
    TRACEPARENT,
    TRACESTATE,
    Header,
    read,
    routing_key_of,
    write,
)
from .context.trace import current_trace_headers

AnyHeaders = Mapping[str, str | bytes | None] | Iterable[tuple[str, str | bytes | None]] | None

# The position of `headers` among the arguments of Producer.produce.
_HEADERS_INDEX = 7


def stamp(headers: AnyHeaders = None) -> list[Header]:
    """Returns a record's headers with the current routing key, baggage and trace added.

    If there is a current routing key and the headers have none, they gain a `routing-key` header, and one
    `baggage` header that merges the current baggage with their own. If they have no `traceparent`, they gain
    the current trace.
    """
    pairs = headers.items() if isinstance(headers, Mapping) else headers or ()
    given = [(name, value.encode() if isinstance(value, str) else value) for name, value in pairs]
    return _add_trace(_add_routing_key(given))


def _add_trace(given: list[Header]) -> list[Header]:
    current = current_trace_headers()
    if not current or any(value and name.lower() == TRACEPARENT for name, value in given):
        return given
    # A tracestate without its traceparent belongs to no trace.
    kept = [(name, value) for name, value in given if name.lower() not in (TRACEPARENT, TRACESTATE)]
    return kept + [(name, value.encode()) for name, value in current.items()]


def _add_routing_key(given: list[Header]) -> list[Header]:
    own = read(given)
    current = baggage.current_members()
    key = routing_key_of(current)
    header = write(current | dict(own))
    if routing_key_of(own) or key is None or header is None:
        return given
    kept = [(name, value) for name, value in given if name.lower() != BAGGAGE]
    return [*kept, (ROUTING_KEY, key.encode(errors="replace")), (BAGGAGE, header.encode())]


class StampingProducer(Producer):
    """A confluent-kafka producer that calls `stamp` on the headers of each record."""

    def produce(self, *arguments: Any, **keywords: Any) -> None:
        given = arguments[_HEADERS_INDEX] if len(arguments) > _HEADERS_INDEX else keywords.get("headers")
        keywords["headers"] = stamp(given)
        super().produce(*arguments[:_HEADERS_INDEX], **keywords)
