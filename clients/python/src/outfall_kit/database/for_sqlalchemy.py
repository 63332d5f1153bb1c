"""Adapts SQLAlchemy's connections and sessions.

An async connection or session runs the same code as a blocking one, through its `run_sync`.
"""

import sys
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Engine, text
from sqlalchemy.exc import StatementError
from sqlalchemy.orm import Session, scoped_session

from ..settings import SetupError
from . import for_dbapi
from .adapter import Adapter, Row, number_placeholders

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession

_NO_TRANSACTION = "an engine has no transaction. Pass the connection or session that does your other writes."


def uses_asyncio() -> bool:
    """Whether the application has imported SQLAlchemy's asyncio extension, which needs greenlet."""
    return "sqlalchemy.ext.asyncio" in sys.modules


def adapt(connection: object) -> Adapter | None:
    if isinstance(connection, Engine):
        raise SetupError(_NO_TRANSACTION)
    if isinstance(connection, scoped_session):
        connection = connection()
    if isinstance(connection, Connection | Session):
        return BlockingAdapter(connection)
    return _adapt_async(connection) if uses_asyncio() else None


def _adapt_async(connection: object) -> Adapter | None:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session

    if isinstance(connection, AsyncEngine):
        raise SetupError(_NO_TRANSACTION)
    if isinstance(connection, async_scoped_session):
        connection = connection()
    return AsyncAdapter(connection) if isinstance(connection, AsyncConnection | AsyncSession) else None


class BlockingAdapter(Adapter):
    is_async = False

    def __init__(self, connection: Connection | Session) -> None:
        self._connection = connection

    async def fetch(self, sql: str, *arguments: object) -> list[Row]:
        return _fetch(self._connection, sql, arguments)

    async def commits_each_statement(self) -> bool:
        return commits_each_statement(self._connection)


class AsyncAdapter(Adapter):
    is_async = True

    def __init__(self, connection: "AsyncConnection | AsyncSession") -> None:
        self._connection = connection

    async def fetch(self, sql: str, *arguments: object) -> list[Row]:
        return await self._connection.run_sync(_fetch, sql, arguments)

    async def commits_each_statement(self) -> bool:
        return await self._connection.run_sync(commits_each_statement)


def commits_each_statement(connection: Connection | Session) -> bool:
    """Asks the driver, because under AUTOCOMMIT, SQLAlchemy reports transactions that Postgres never sees."""
    pooled = _connection_of(connection).connection
    driver: Any = pooled.driver_connection
    if hasattr(driver, "is_in_transaction"):
        # asyncpg has no autocommit mode. SQLAlchemy's wrapper keeps that setting for it.
        return getattr(pooled.dbapi_connection, "autocommit", False) and not driver.is_in_transaction()
    return for_dbapi.commits_each_statement(driver)


def _fetch(connection: Connection | Session, sql: str, arguments: tuple[object, ...]) -> list[Row]:
    # Without the parentheses, SQLAlchemy would not recognise a parameter that a `::` cast follows.
    statement = text(number_placeholders(sql, "(:p{})"))
    parameters = {f"p{number}": argument for number, argument in enumerate(arguments, 1)}
    try:
        return [tuple(row) for row in _connection_of(connection).execute(statement, parameters)]
    except StatementError as error:
        # The parameters can hold a payload.
        error.hide_parameters = True
        raise


def _connection_of(connection: Connection | Session) -> Connection:
    return connection.connection() if isinstance(connection, Session) else connection
