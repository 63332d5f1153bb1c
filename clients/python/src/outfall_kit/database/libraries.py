"""Finds the adapter for an application's connection.

An object can come from a library only if the application has imported that library. So the kit looks only at
the libraries in `sys.modules`, and needs none of them to be installed.
"""

import inspect
import sys
from collections.abc import Callable

from ..settings import SetupError
from .adapter import Adapter, TransactionSource
from .for_dbapi import CursorAdapter

_NEEDS_ASYNC_PROCESSOR = "the connection is async, and nothing would await it. Use AsyncProcessor."
_NEEDS_PROCESSOR = "the connection would block the event loop. Use an async connection, or Processor."


def adapt(connection: object) -> Adapter:
    """Raises SetupError if the kit cannot run statements on `connection`."""
    if "psycopg" in sys.modules:
        from . import for_psycopg

        if adapter := for_psycopg.adapt(connection):
            return adapter
    if "asyncpg" in sys.modules:
        from . import for_asyncpg

        if adapter := for_asyncpg.adapt(connection):
            return adapter
    if _has_sqlalchemy():
        from . import for_sqlalchemy

        if adapter := for_sqlalchemy.adapt(connection):
            return adapter
    if hasattr(connection, "execute"):
        return CursorAdapter(connection)
    raise SetupError(
        f"a {type(connection).__name__} cannot run SQL. "
        "Pass a connection or session of psycopg, SQLAlchemy or asyncpg, or a DB-API cursor."
    )


async def open_source(connect: Callable[[], object], is_async: bool) -> TransactionSource:
    """Opens a worker's source of transactions. `connect` is what the application passed to `run_in`."""
    source = None
    if _has_sqlalchemy():
        from .sqlalchemy_sessions import sessions_of

        source = sessions_of(connect)
    source = source or await _take_over(await _call(connect, is_async))
    if source.is_async != is_async:
        await source.close()
        raise SetupError(_NEEDS_PROCESSOR if is_async else _NEEDS_ASYNC_PROCESSOR)
    return source


async def _call(connect: Callable[[], object], is_async: bool) -> object:
    try:
        connection = connect()
        if is_async and inspect.isawaitable(connection):
            return await connection
    except ValueError as error:
        # A certificate error is also a ValueError, but it is about the server and may pass.
        if isinstance(error, OSError):
            raise
        # asyncpg's error for a malformed URL can quote a part of the password.
        raise SetupError(
            f"the database cannot be used: {type(error).__name__}: its URL cannot be read."
        ) from None
    if not is_async and (inspect.isawaitable(connection) or hasattr(connection, "__aenter__")):
        if inspect.iscoroutine(connection):
            connection.close()
        raise SetupError(_NEEDS_ASYNC_PROCESSOR)
    return connection


async def _take_over(connection: object) -> TransactionSource:
    if "psycopg" in sys.modules:
        from . import for_psycopg

        if source := await for_psycopg.take_over(connection):
            return source
    if "asyncpg" in sys.modules:
        from . import for_asyncpg

        if source := await for_asyncpg.take_over(connection):
            return source
    raise SetupError(
        f"`connect` returned a {type(connection).__name__}. "
        "Return a connection of psycopg or asyncpg, or pass SQLAlchemy's sessionmaker itself as `connect`."
    )


def _has_sqlalchemy() -> bool:
    """Ignores SQLAlchemy 1, which the kit does not support, but which an application may use for
    other work.
    """
    return not getattr(sys.modules.get("sqlalchemy"), "__version__", "1.").startswith("1.")
