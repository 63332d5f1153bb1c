"""Adapts a cursor whose `execute` takes `%s` placeholders, such as one of psycopg2 or Django."""

import inspect
from collections.abc import Mapping
from typing import Any

from .adapter import Adapter, Row

# This is libpq's PQTRANS_IDLE, which psycopg and psycopg2 both report.
_IDLE = 0


def commits_each_statement(connection: Any) -> bool:
    """Whether a DB-API connection is in autocommit mode, and does not report an open transaction."""
    status = getattr(getattr(connection, "info", None), "transaction_status", _IDLE)
    return getattr(connection, "autocommit", False) is True and status == _IDLE


class CursorAdapter(Adapter):
    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor
        self.is_async = inspect.iscoroutinefunction(cursor.execute)

    async def execute(self, sql: str, *arguments: object) -> None:
        await self._result_of(self._cursor.execute(sql, arguments))

    async def fetch(self, sql: str, *arguments: object) -> list[Row]:
        await self.execute(sql, *arguments)
        rows = await self._result_of(self._cursor.fetchall())
        return [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]

    async def commits_each_statement(self) -> bool:
        return commits_each_statement(getattr(self._cursor, "connection", self._cursor))

    async def _result_of(self, returned: Any) -> Any:
        return await returned if self.is_async else returned
