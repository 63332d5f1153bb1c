"""For services that publish to Kafka themselves."""

from collections.abc import Iterable, Mapping
from typing import Any

from confluent_kafka import Producer

from . import baggage
from .headers import BAGGAGE, ROUTING_KEY, Header, key_of, read, write

AnyHeaders = Mapping[str, str | bytes | None] | Iterable[tuple[str, str | bytes | None]] | None

# Where `headers` stands among the arguments of Producer.produce.
_HEADERS_AT = 7


def stamp(headers: AnyHeaders = None) -> list[Header]:
    """The headers with the routing key of the active baggage, unless they have one of their own."""
    pairs = headers.items() if isinstance(headers, Mapping) else headers or ()
    given = [(name, value.encode() if isinstance(value, str) else value) for name, value in pairs]
    own, active = read(given), baggage.active()
    key, header = key_of(active), write(active | dict(own))
    if key_of(own) or key is None or header is None:
        return given
    kept = [(name, value) for name, value in given if name.lower() != BAGGAGE]
    return [*kept, (ROUTING_KEY, key.encode(errors="replace")), (BAGGAGE, header.encode())]


class StampingProducer(Producer):
    """A producer that stamps each record."""

    def produce(self, *arguments: Any, **named: Any) -> None:
        given = arguments[_HEADERS_AT] if len(arguments) > _HEADERS_AT else named.get("headers")
        named["headers"] = stamp(given)
        super().produce(*arguments[:_HEADERS_AT], **named)
