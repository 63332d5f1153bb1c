"""Between a record's headers and OpenTelemetry's active baggage."""

from collections.abc import Mapping
from typing import Protocol, TypeVar

from opentelemetry import baggage
from opentelemetry.context import Context

from . import headers

_Result = TypeVar("_Result", covariant=True)


class Executor(Protocol[_Result]):
    """A psycopg connection or cursor, or any other that takes %s."""

    def execute(self, query: str, parameters: tuple[str | None], /) -> _Result: ...


def context_of(members: Mapping[str, str]) -> Context:
    """The current context, with these members as its baggage."""
    context = baggage.clear()
    for name, value in members.items():
        context = baggage.set_baggage(name, value, context)
    return context


def active() -> dict[str, str]:
    return {name: str(value) for name, value in baggage.get_all().items() if value is not None}


def routing_key() -> str | None:
    """The routing key in the active baggage."""
    return headers.key_of(active())


def baggage_header() -> str | None:
    """The active baggage as a W3C header, which is also what outfall.set_baggage() takes."""
    return headers.write(active())


def set_baggage(connection: Executor[_Result]) -> _Result:
    """Has the outbox rows of the current transaction carry the active baggage.

    With an async connection, await the result. Under autocommit, open a transaction first.
    """
    return connection.execute("SELECT outfall.set_baggage(%s)", (baggage_header(),))
