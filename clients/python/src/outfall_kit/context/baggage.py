"""Reads and sets the current OpenTelemetry baggage, which carries the routing key while a handler runs."""

from collections.abc import Mapping
from typing import Protocol, TypeVar

from opentelemetry import baggage
from opentelemetry.context import Context

from . import headers

_Result = TypeVar("_Result", covariant=True)


class Executor(Protocol[_Result]):
    """A psycopg connection or cursor, or any other object whose `execute` takes `%s` placeholders."""

    def execute(self, query: str, parameters: tuple[str | None], /) -> _Result: ...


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


def set_baggage(connection: Executor[_Result]) -> _Result:
    """Attaches the current baggage to the outbox events that this transaction writes from here on.

    With an async connection, await the result. Under autocommit, open a transaction first.
    """
    return connection.execute("SELECT outfall.set_baggage(%s)", (baggage_header(),))
