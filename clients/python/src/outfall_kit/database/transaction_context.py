"""Copies the current baggage and trace into a transaction, whose outbox events then carry them."""

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from ..context.baggage import baggage_header
from ..context.headers import TRACEPARENT, TRACESTATE
from ..context.trace import current_trace_headers
from ..settings import SetupError
from .adapter import Adapter, AsyncExecutor, Executor
from .libraries import adapt

if TYPE_CHECKING:
    from sqlalchemy import Engine
    from sqlalchemy.ext.asyncio import AsyncEngine

_SET_BAGGAGE = "outfall.set_baggage(%s::text)"
_SET_TRACE = (
    "set_config('outfall.traceparent', %s::text, true), set_config('outfall.tracestate', %s::text, true)"
)
_HAS_SET_BAGGAGE = (
    "EXISTS (SELECT FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace "
    "WHERE n.nspname = 'outfall' AND p.proname = 'set_baggage' AND has_schema_privilege(n.oid, 'USAGE'))"
)


class ContextHeaders(NamedTuple):
    """A context as W3C headers. An empty string stands for a missing header."""

    baggage: str
    traceparent: str
    tracestate: str

    @staticmethod
    def current() -> "ContextHeaders":
        trace = current_trace_headers()
        return ContextHeaders(baggage_header() or "", trace.get(TRACEPARENT, ""), trace.get(TRACESTATE, ""))


@overload
def set_baggage(connection: AsyncExecutor) -> Coroutine[Any, Any, None]: ...  # type: ignore[overload-overlap]
@overload
def set_baggage(connection: Executor) -> None: ...
def set_baggage(connection: object) -> object:
    """Attaches the current baggage and trace to the outbox events that this transaction writes from here on.

    With an async connection, await the result. Raises SetupError under autocommit, unless a transaction is
    open.
    """
    adapter = adapt(connection)
    return adapter.run(_set_context(adapter, ContextHeaders.current()))


def propagate_context(engine: "Engine | AsyncEngine") -> None:
    """Makes each transaction of a SQLAlchemy engine take the baggage and trace that are current at its start.

    The outbox rows that the transaction inserts then carry them. Call this once, after you create the engine.
    """
    from . import sqlalchemy_hook

    sqlalchemy_hook.install(engine)


async def set_context_if_any(adapter: Adapter) -> None:
    """Like `set_baggage`, but does nothing for an empty context, and works in a database without Outfall's
    SQL.
    """
    context = ContextHeaders.current()
    if not any(context):
        return
    await _require_transaction(adapter)
    sql = f"SELECT {_SET_TRACE}, {_HAS_SET_BAGGAGE}"
    rows = await adapter.fetch(sql, context.traceparent, context.tracestate)
    has_set_baggage = rows[0][2]
    if has_set_baggage and context.baggage:
        await adapter.execute(f"SELECT {_SET_BAGGAGE}", context.baggage)


async def _set_context(adapter: Adapter, context: ContextHeaders) -> None:
    await _require_transaction(adapter)
    await adapter.execute(f"SELECT {_SET_BAGGAGE}, {_SET_TRACE}", *context)


async def _require_transaction(adapter: Adapter) -> None:
    if await adapter.commits_each_statement():
        raise SetupError(
            "the routing key and the trace would be lost, because the connection is in autocommit mode and "
            "they last only for one transaction. Open a transaction first. With SQLAlchemy, use an isolation "
            "level other than AUTOCOMMIT."
        )
