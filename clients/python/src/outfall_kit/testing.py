"""Helps you test a handler without Kafka.

For example, `run_handler(book, make_event("ana", {"cents": 500}, routing_key="k7"), connection)`.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar
from uuid import UUID, uuid4

from .context.headers import ROUTING_KEY, TRACEPARENT
from .context.spans import process_span
from .coroutines import run_blocking
from .database.adapter import AsyncExecutor, Executor
from .database.libraries import adapt
from .database.transaction_context import set_context_if_any
from .event import Event
from .payload import Payload, encode
from .subscription import reject_async_handler, reject_awaitable

__all__ = ["make_event", "run_handler", "run_handler_async"]

_Result = TypeVar("_Result")
_GROUP = "test"


def make_event(
    key: str | bytes | None = None,
    value: bytes | Payload = None,
    *,
    type: str | None = None,
    id: str | UUID | None = None,
    sequence: int | None = None,
    routing_key: str | None = None,
    traceparent: str | None = None,
    topic: str = "test",
    headers: Mapping[str, str | bytes] | None = None,
) -> Event:
    """Builds an event with the headers that Outfall would give it. The default `id` is a new UUID.

    A `value` that is bytes or a string is used as it is. Any other value is encoded as `emit` would encode
    it.
    """
    named = {
        "id": id or uuid4(),
        "type": type,
        "sequence": sequence,
        ROUTING_KEY: routing_key,
        TRACEPARENT: traceparent,
        **(headers or {}),
    }
    present = [(name, _to_bytes(content)) for name, content in named.items() if content is not None]
    encoded = value if isinstance(value, str | bytes) else encode(value)
    return Event(topic, 0, 0, 0, _to_bytes(key), _to_bytes(encoded), present)


def run_handler(handler: Callable[..., _Result], event: Event, connection: Executor | None = None) -> _Result:
    """Calls the handler as a processor would, with the event's routing key and trace active.

    If you pass a `connection`, its transaction gets that context, and the handler receives the connection as
    its second argument. Nothing is committed.
    """
    reject_async_handler(handler)
    with process_span(event, _GROUP):
        if connection is None:
            result = handler(event)
        else:
            run_blocking(set_context_if_any(adapt(connection)))
            result = handler(event, connection)
        reject_awaitable(result)
        return result


async def run_handler_async(
    handler: Callable[..., Awaitable[_Result]], event: Event, connection: AsyncExecutor | None = None
) -> _Result:
    """Like `run_handler`, for an async handler."""
    with process_span(event, _GROUP):
        if connection is None:
            return await handler(event)
        await set_context_if_any(adapt(connection))
        return await handler(event, connection)


def _to_bytes(content: object) -> bytes | None:
    return content if content is None or isinstance(content, bytes) else str(content).encode()
