"""What the kit needs from a connection, whichever library it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeVar

from ..coroutines import run_blocking

_Result = TypeVar("_Result")

Row = tuple[Any, ...]


class Executor(Protocol):
    """A blocking connection, cursor or session of psycopg or SQLAlchemy, or another library's
    DB-API cursor.
    """

    def execute(self, statement: Any, parameters: Any, /) -> object: ...


class AsyncExecutor(Protocol):
    """An async connection, cursor or session of psycopg, SQLAlchemy or asyncpg."""

    def execute(self, statement: Any, parameters: Any, /) -> Awaitable[object]: ...


class Adapter(ABC):
    """Runs statements with `%s` placeholders. Unless `is_async` is true, the methods block and
    never suspend.
    """

    is_async: bool

    @abstractmethod
    async def fetch(self, sql: str, *arguments: object) -> list[Row]:
        """Returns the rows as tuples, however the application has configured its rows."""

    @abstractmethod
    async def commits_each_statement(self) -> bool:
        """Whether the connection is in autocommit mode, with no transaction open."""

    async def execute(self, sql: str, *arguments: object) -> None:
        await self.fetch(sql, *arguments)

    def run(self, work: Coroutine[Any, Any, _Result]) -> _Result | Coroutine[Any, Any, _Result]:
        """Runs `work` now on a blocking connection. On an async one, returns it for the application
        to await.
        """
        return work if self.is_async else run_blocking(work)


@dataclass(frozen=True, slots=True)
class Transaction:
    """A transaction that a processor owns."""

    adapter: Adapter
    connection: object
    """The connection or session that the handler receives."""
    confirm: Callable[[], Awaitable[None]]
    """Call this after the handler. It raises unless a commit would store all the work of this transaction."""


class TransactionSource(Protocol):
    """Gives one worker its transactions, one at a time."""

    @property
    def is_async(self) -> bool: ...

    @property
    def is_closed(self) -> bool: ...

    def begin(self) -> AbstractAsyncContextManager[Transaction]:
        """Commits when the block ends, or rolls back if the block raises."""

    async def close(self) -> None: ...


class BrokenTransactionError(RuntimeError):
    """The handler ended the processor's transaction, or ignored an SQL error in it. The attempt has
    failed.
    """

    def __init__(self, message: str = "the handler returned from a transaction that had failed or ended"):
        super().__init__(message)


@cache
def number_placeholders(sql: str, pattern: str) -> str:
    """Replaces each `%s` with `pattern`, in which `{}` stands for the parameter's number, from 1."""
    return sql % tuple(pattern.format(number + 1) for number in range(sql.count("%s")))
