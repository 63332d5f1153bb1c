"""Adapts asyncpg's connections."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from asyncpg import Connection, InterfaceError, Pool

from ..settings import SetupError
from .adapter import Adapter, BrokenTransactionError, Row, Transaction, TransactionSource, number_placeholders

_CLOSE_TIMEOUT = 5.0


def adapt(connection: object) -> Adapter | None:
    if isinstance(connection, Pool):
        raise SetupError("a pool has no transaction. Pass the connection that `pool.acquire()` gives you.")
    # A connection from a pool is a proxy, which asyncpg also counts as a Connection.
    return _AsyncpgAdapter(connection) if isinstance(connection, Connection) else None


async def take_over(connection: object) -> TransactionSource | None:
    """Prepares a new connection for a worker."""
    if not isinstance(connection, Connection):
        return None
    if connection.is_in_transaction():
        connection.terminate()
        raise SetupError(
            "`connect` left a transaction open, so the processor could not commit. End it there."
        )
    return _AsyncpgAdapter(connection)


class _AsyncpgAdapter(Adapter):
    is_async = True

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def is_closed(self) -> bool:
        # A pool takes a lost connection back, and every method of its proxy then raises.
        with suppress(InterfaceError):
            return self._connection.is_closed()
        return True

    async def fetch(self, sql: str, *arguments: object) -> list[Row]:
        records = await self._connection.fetch(number_placeholders(sql, "${}"), *arguments)
        return [tuple(record) for record in records]

    async def commits_each_statement(self) -> bool:
        return not self._connection.is_in_transaction()

    @asynccontextmanager
    async def begin(self) -> AsyncIterator[Transaction]:
        try:
            async with self._connection.transaction():
                yield Transaction(self, self._connection, self._confirm)
        finally:
            # asyncpg cannot roll back while a statement is running, such as one that a failed handler left
            # behind. The transaction would then keep its locks, and no later step could begin on this
            # connection.
            if not self.is_closed and self._connection.is_in_transaction():
                self._connection.terminate()

    async def close(self) -> None:
        if not self.is_closed:
            await self._connection.close(timeout=_CLOSE_TIMEOUT)

    async def _confirm(self) -> None:
        if not self._connection.is_in_transaction():
            raise BrokenTransactionError
        # asyncpg does not tell whether a transaction has failed. If it has, Postgres refuses this statement.
        await self._connection.execute("SELECT 1")
