"""Checks the types that applications see. mypy reads this file, and nothing runs it."""

from decimal import Decimal
from typing import Any
from uuid import UUID

import asyncpg
import psycopg
from outfall_kit import AsyncProcessor, Event, Inbox, Processor, emit, set_baggage
from psycopg.rows import TupleRow
from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session, async_sessionmaker
from sqlalchemy.orm import Session, scoped_session, sessionmaker
from typing_extensions import assert_type


def blocking_connections_return_their_result(
    connection: psycopg.Connection[Any]
    | psycopg.Cursor[Any]
    | Connection
    | Session
    | scoped_session[Session],
    event: Event,
) -> None:
    assert_type(emit(connection, "account", 7, "Paid", {"amount": Decimal("1.10")}), UUID)
    assert_type(Inbox("billing").accept(connection, event), bool)
    set_baggage(connection)


async def async_connections_are_awaited(
    connection: psycopg.AsyncConnection[TupleRow]
    | psycopg.AsyncCursor[TupleRow]
    | asyncpg.Connection
    | asyncpg.pool.PoolConnectionProxy
    | AsyncConnection
    | AsyncSession
    | async_scoped_session[AsyncSession],
    event: Event,
) -> None:
    assert_type(await emit(connection, "account", "ana", "Paid", None), UUID)
    assert_type(await Inbox("billing").accept(connection, event), bool)
    await set_baggage(connection)


async def a_handler_receives_what_connect_returns(
    processor: Processor,
    async_processor: AsyncProcessor,
    sessions: sessionmaker[Session],
    async_sessions: async_sessionmaker[AsyncSession],
) -> None:
    async def with_session(event: Event, session: AsyncSession) -> None: ...
    async def with_asyncpg(event: Event, connection: asyncpg.Connection) -> None: ...

    processor.run_in(sessions, lambda _, session: assert_type(session, Session))
    await async_processor.run_in(async_sessions, with_session)
    await async_processor.run_in(lambda: asyncpg.connect(""), with_asyncpg)
