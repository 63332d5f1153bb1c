"""Gives a processor's handler a SQLAlchemy session that cannot end the processor's transaction.

The processor begins the transaction on a connection, and the session joins it with a savepoint. The session's
`commit` therefore only releases the savepoint, and the handler's work still commits together with the inbox's
row. If the session rolls back, the attempt fails, because the event would count as handled without its work.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.orm import Session, SessionTransaction, sessionmaker

from ..settings import SetupError
from .adapter import BrokenTransactionError, Transaction, TransactionSource
from .for_sqlalchemy import AsyncAdapter, BlockingAdapter, commits_each_statement, uses_asyncio

_ONE_ENGINE = "the processor needs a session that uses only one engine. Pass `sessionmaker(engine)`."


def sessions_of(factory: object) -> TransactionSource | None:
    """Returns None unless `factory` is a sessionmaker or an async_sessionmaker."""
    if uses_asyncio():
        from sqlalchemy.ext.asyncio import AsyncEngine, async_sessionmaker

        if isinstance(factory, sessionmaker | async_sessionmaker):
            if isinstance(factory.kw.get("bind"), AsyncEngine):
                return _AsyncSessions(factory)
        if isinstance(factory, async_sessionmaker):
            raise SetupError("the async_sessionmaker has no async engine. Pass `async_sessionmaker(engine)`.")
    if not isinstance(factory, sessionmaker):
        return None
    if not isinstance(factory.kw.get("bind"), Engine):
        raise SetupError(_ONE_ENGINE)
    return _BlockingSessions(factory)


class _GuardedTransaction:
    """One transaction of the processor, which watches what the handler's session does with it."""

    def __init__(self, connection: Connection, session: Session) -> None:
        if session.get_bind() is not connection:
            raise SetupError(_ONE_ENGINE)
        if commits_each_statement(connection):
            raise SetupError(
                "the engine's isolation level is AUTOCOMMIT, so it has no transactions. Remove it."
            )
        self._connection = connection
        self._session = session
        self._transaction = connection.begin()
        self._may_commit = False
        self._has_session_committed = False
        self._has_lost_work = False
        event.listen(connection, "commit", self._before_connection_commit)
        event.listen(session, "after_commit", self._after_session_commit)
        event.listen(session, "after_transaction_end", self._after_session_transaction)

    def confirm(self) -> None:
        """Flushes the session. Raises if the handler has lost any work of this transaction."""
        if self._has_lost_work:
            raise BrokenTransactionError(
                "the handler rolled back or closed its session. To undo some work, use begin_nested()"
            )
        if not (self._session.is_active and self._transaction.is_active):
            raise BrokenTransactionError
        self._session.commit()
        # If the handler ignored an SQL error, Postgres refuses this. It would answer COMMIT with a silent
        # rollback.
        self._connection.exec_driver_sql("SELECT 1")

    def commit(self) -> None:
        self._may_commit = True
        self._transaction.commit()

    def _before_connection_commit(self, connection: Connection) -> None:
        if not self._may_commit:
            # SQLAlchemy sends no ROLLBACK after a commit that raised, so the connection must not be reused.
            connection.invalidate()
            raise BrokenTransactionError("the handler tried to commit the processor's connection")

    def _after_session_commit(self, session: Session) -> None:
        self._has_session_committed = not session.in_nested_transaction()

    def _after_session_transaction(self, _: Session, transaction: SessionTransaction) -> None:
        if transaction.parent is None:
            self._has_lost_work |= not self._has_session_committed
            self._has_session_committed = False


class _Sessions:
    """Takes a connection from the engine's pool for each transaction, so there is nothing to close."""

    is_closed = False

    def __init__(self, factory: Any) -> None:
        if factory.kw.get("binds"):
            raise SetupError(_ONE_ENGINE)
        self._factory = factory
        self._engine = factory.kw["bind"]

    async def close(self) -> None:
        pass

    def _session_on(self, connection: object) -> Any:
        return self._factory(bind=connection, join_transaction_mode="create_savepoint")


class _BlockingSessions(_Sessions):
    is_async = False

    @asynccontextmanager
    async def begin(self) -> AsyncIterator[Transaction]:
        async def confirm() -> None:
            guarded.confirm()

        # The connection closes first, which rolls back. The session then has no savepoint left to undo.
        with ExitStack() as sessions, self._engine.connect() as connection:
            session = sessions.enter_context(self._session_on(connection))
            guarded = _GuardedTransaction(connection, session)
            yield Transaction(BlockingAdapter(connection), session, confirm)
            guarded.commit()


class _AsyncSessions(_Sessions):
    is_async = True

    @asynccontextmanager
    async def begin(self) -> AsyncIterator[Transaction]:
        async def confirm() -> None:
            await connection.run_sync(lambda _: guarded.confirm())

        async with AsyncExitStack() as sessions, self._engine.connect() as connection:
            session = await sessions.enter_async_context(self._session_on(connection))
            guarded = await connection.run_sync(_GuardedTransaction, session.sync_session)
            yield Transaction(AsyncAdapter(connection), session, confirm)
            await connection.run_sync(lambda _: guarded.commit())
