"""Reads and sets the current OpenTelemetry baggage, which carries the routing key while a handler runs."""

from collections.abc import Mapping

from opentelemetry import baggage
from opentelemetry.context import Context

from . import headers


def context_of(members: Mapping[str, str]) -> Context:
    """Returns a copy of the current context whose baggage is `members`."""
    context = baggage.clear()
    for name, value in members.items():
        context = baggage.set_baggage(name, value, context)
    return context


def current_members() -> dict[str, str]:
    return {name: str(value) for name, value in baggage.get_all().items() if value is not None}


def routing_key() -> str | None:
    """Returns the routing key in the current baggage. In a handler, that is the record's routing key."""
    return headers.routing_key_of(current_members())


def baggage_header() -> str | None:
    """Returns the current baggage as a W3C `baggage` header, or None if it is empty.

    The SQL function `outfall.set_baggage()` takes the same format.
    """
    return headers.write(current_members())
