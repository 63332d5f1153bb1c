"""Sets the context of each transaction of a SQLAlchemy engine.

The context is set just before the transaction's first statement. A leading SET TRANSACTION does not count as
that statement, because Postgres accepts it only before the first query.
"""

import re
from typing import Any

from sqlalchemy import Connection, Engine, event

from ..coroutines import run_blocking
from ..settings import SetupError
from .for_sqlalchemy import BlockingAdapter
from .transaction_context import set_context_if_any

# This key is in `Connection.info` from the start of a transaction until its context is set.
_NEEDS_CONTEXT = "outfall_kit.needs_context"
_SET_TRANSACTION = re.compile(r"\s*SET\s+TRANSACTION\b", re.IGNORECASE)


def install(engine: object) -> None:
    engine = getattr(engine, "sync_engine", engine)
    if not isinstance(engine, Engine) or engine.dialect.name != "postgresql":
        raise SetupError("propagate_context needs a SQLAlchemy Engine or AsyncEngine for Postgres. Pass one.")
    if not event.contains(engine, "begin", _on_begin):
        event.listen(engine, "begin", _on_begin)
        event.listen(engine, "begin_twophase", _on_begin)
        event.listen(engine, "before_cursor_execute", _before_statement)


def _on_begin(connection: Connection, *_: Any) -> None:
    connection.info[_NEEDS_CONTEXT] = True


def _before_statement(connection: Connection, _cursor: object, statement: str, *_: Any) -> None:
    if _NEEDS_CONTEXT in connection.info and not _SET_TRANSACTION.match(statement):
        del connection.info[_NEEDS_CONTEXT]
        # An async engine calls its listeners with a blocking connection too, and does the waiting for them.
        run_blocking(set_context_if_any(BlockingAdapter(connection)))
