"""Adapts psycopg's connections."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from psycopg import AsyncConnection, AsyncCursor, Connection, Cursor
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from .adapter import Adapter, BrokenTransactionError, Row, Transaction, TransactionSource
from .for_dbapi import commits_each_statement

_ROLLED_BACK = "the handler rolled the transaction back"


def adapt(connection: object) -> Adapter | None:
    # The kit opens its own cursor, so that the application's cursor keeps its results.
    if isinstance(connection, Cursor | AsyncCursor):
        connection = connection.connection
    if isinstance(connection, Connection):
        return _BlockingAdapter(connection)
    if isinstance(connection, AsyncConnection):
        return _AsyncAdapter(connection)
    return None


async def take_over(connection: object) -> TransactionSource | None:
    """Prepares a new connection for a worker.

    It commits first. If `connect` left a transaction open, each of ours would only be a savepoint inside it.
    """
    if isinstance(connection, Connection):
        connection.commit()
        return _BlockingAdapter(connection)
    if isinstance(connection, AsyncConnection):
        await connection.commit()
        return _AsyncAdapter(connection)
    return None


class _PsycopgAdapter(Adapter):
    _connection: Connection[Any] | AsyncConnection[Any]

    @property
    def is_closed(self) -> bool:
        return self._connection.closed

    async def commits_each_statement(self) -> bool:
        return commits_each_statement(self._connection)

    async def _confirm(self) -> None:
        # If the handler ignored an SQL error, Postgres would answer COMMIT with a silent rollback.
        if self._connection.info.transaction_status != TransactionStatus.INTRANS:
            raise BrokenTransactionError


class _BlockingAdapter(_PsycopgAdapter):
    is_async = False
    _connection: Connection[Any]

    def __init__(self, connection: Connection[Any]) -> None:
        self._connection = connection

    async def fetch(self, sql: str, *arguments: object) -> list[Row]:
        with self._connection.cursor(row_factory=tuple_row) as cursor:
            return cursor.execute(sql, arguments).fetchall()

    @asynccontextmanager
    async def begin(self) -> AsyncIterator[Transaction]:
        with self._connection.transaction():
            yield Transaction(self, self._connection, self._confirm)
            return
        # psycopg swallows its Rollback exception, so a handler that raises it ends up here.
        raise BrokenTransactionError(_ROLLED_BACK)

    async def close(self) -> None:
        self._connection.close()


class _AsyncAdapter(_PsycopgAdapter):
    is_async = True
    _connection: AsyncConnection[Any]

    def __init__(self, connection: AsyncConnection[Any]) -> None:
        self._connection = connection

    async def fetch(self, sql: str, *arguments: object) -> list[Row]:
        async with self._connection.cursor(row_factory=tuple_row) as cursor:
            await cursor.execute(sql, arguments)
            return await cursor.fetchall()

    @asynccontextmanager
    async def begin(self) -> AsyncIterator[Transaction]:
        async with self._connection.transaction():
            yield Transaction(self, self._connection, self._confirm)
            return
        # psycopg swallows its Rollback exception, so a handler that raises it ends up here.
        raise BrokenTransactionError(_ROLLED_BACK)

    async def close(self) -> None:
        await self._connection.close()
