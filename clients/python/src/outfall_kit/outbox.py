"""Writes events to the outbox."""

from collections.abc import Coroutine, Mapping
from typing import Any, overload
from uuid import UUID

from .database.adapter import Adapter, AsyncExecutor, Executor
from .database.libraries import adapt
from .database.transaction_context import ContextHeaders
from .payload import EncodedJson, Payload, encode

# The JSON is passed as text, so that a driver's own codec for jsonb cannot encode it again.
_EMIT = (
    "SELECT outfall.emit(%s::text, %s::text, %s::text, %s::text::jsonb, "
    "outfall.merge_context(%s::text::jsonb, %s::text, %s::text, %s::text), %s::boolean)::text"
)


@overload
def emit(  # type: ignore[overload-overlap]
    connection: AsyncExecutor,
    aggregatetype: str,
    aggregateid: str | int | UUID | None,
    type: str | None,
    payload: Payload,
    *,
    metadata: Mapping[str, object] | EncodedJson | None = None,
    numbered: bool = True,
) -> Coroutine[Any, Any, UUID]: ...
@overload
def emit(
    connection: Executor,
    aggregatetype: str,
    aggregateid: str | int | UUID | None,
    type: str | None,
    payload: Payload,
    *,
    metadata: Mapping[str, object] | EncodedJson | None = None,
    numbered: bool = True,
) -> UUID: ...
def emit(
    connection: object,
    aggregatetype: str,
    aggregateid: str | int | UUID | None,
    type: str | None,
    payload: Payload,
    *,
    metadata: Mapping[str, object] | EncodedJson | None = None,
    numbered: bool = True,
) -> object:
    """Writes an event in the connection's transaction, with the current baggage and trace. Returns its id.

    With an async connection, await the result. A Decimal in the payload becomes an exact JSON number. Wrap
    JSON that is already encoded in `EncodedJson`. The payload None makes a tombstone. The members of
    `metadata` win over the current context. If `numbered` is true, the event gets its entity's next sequence
    number.
    """
    adapter = adapt(connection)
    key = None if aggregateid is None else str(aggregateid)
    event = (aggregatetype, key, type, encode(payload), encode(metadata))
    return adapter.run(_insert(adapter, *event, *ContextHeaders.current(), numbered))


async def _insert(adapter: Adapter, *arguments: object) -> UUID:
    rows = await adapter.fetch(_EMIT, *arguments)
    return UUID(rows[0][0])
