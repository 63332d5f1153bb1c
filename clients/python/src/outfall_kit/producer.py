"""Passes the routing key on to records that a service sends to Kafka itself."""

from collections.abc import Iterable, Mapping
from typing import Any

from confluent_kafka import Producer

from .context import baggage
from .context.headers import BAGGAGE, ROUTING_KEY, Header, read, routing_key_of, write

AnyHeaders = Mapping[str, str | bytes | None] | Iterable[tuple[str, str | bytes | None]] | None

# The position of `headers` among the arguments of Producer.produce.
_HEADERS_INDEX = 7


def stamp(headers: AnyHeaders = None) -> list[Header]:
    """Returns a record's headers with the current routing key and baggage added.

    Nothing is added if there is no current routing key, or if the headers already have one. Otherwise they
    gain a `routing-key` header, and one `baggage` header that merges the current baggage with their own.
    """
    pairs = headers.items() if isinstance(headers, Mapping) else headers or ()
    given = [(name, value.encode() if isinstance(value, str) else value) for name, value in pairs]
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
