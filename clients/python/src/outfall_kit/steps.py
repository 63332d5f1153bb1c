"""What a worker does with a task. Each step is one transaction, and a task moves on only once that commits.

A failure counts against an event only if its handler was reached, so an outage makes no dead letters.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opentelemetry.context import attach, detach

from . import baggage
from .crew import Crew, Task
from .event import Event, ProcessingError
from .gate import Gate
from .headers import read
from .letters import Letters, cause_of, headers_for
from .options import Options
from .subscription import require_done
from .tables import Tables

# Classes of SQLSTATE that no retry mends.
_LASTING = ("0A", "22", "23", "28", "3D", "3F", "42", "54", "P0")

_log = logging.getLogger("outfall_kit")


@dataclass(frozen=True)
class Parts:
    """What the workers share."""

    options: Options
    gate: Gate
    crew: Crew
    handler: Callable[[Event, Any], object]
    connect: Callable[[], Any] | None
    tables: Tables | None
    letters: Letters | None


class Steps:
    """One worker's, with its connection."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._connection: Any = None
        self._has_reached_handler = False

    def work(self) -> None:
        try:
            self._parts.crew.work(self._attempt)
        finally:
            self.close()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def check(self) -> None:
        """Raises unless the database can be used."""
        with self._transaction() as connection:
            if self._parts.tables is not None:
                self._parts.tables.sweep(connection, [], [])

    def _attempt(self, task: Task) -> float | None:
        self._has_reached_handler = False
        try:
            with self._transaction() as connection:
                next_entity = self._step(connection, task)
        except Exception as error:
            return self._count(task, error) if self._has_reached_handler else self._sit_out(task, error)
        task.kind, task.entity, task.failures, task.outages = "take", next_entity, 0, 0
        return None if next_entity is None else 0.0

    def _count(self, task: Task, error: Exception) -> float:
        options, kind = self._parts.options, type(error).__name__
        task.failures, task.cause = task.failures + 1, cause_of(f"{kind}: {error}")
        _log.warning(
            "attempt %d of %d at %s failed with %s", task.failures, options.attempts, task.event, kind
        )
        if task.failures < options.attempts:
            return options.pause_after(task.failures)
        if self._parts.letters is None:
            raise ProcessingError(
                f"the handler has given up on {task.event}. Mend it, or set a dead-letter topic."
            ) from error
        return 0.0

    def _sit_out(self, task: Task, error: Exception) -> float:
        if isinstance(error, ProcessingError):
            raise error
        if (getattr(error, "sqlstate", None) or "").startswith(_LASTING):
            raise ProcessingError(refusal(error)) from None
        task.outages += 1
        self._parts.crew.disturbed_at = time.monotonic()
        _log.warning("retrying after %s", _summary(error))
        return min(0.1 * (1 << min(task.outages - 1, 10)), 5.0)

    @contextmanager
    def _transaction(self) -> Iterator[Any]:
        if self._parts.connect is None:
            yield None
            return
        if self._connection is None or self._connection.closed:
            self._connection = self._parts.connect()
            # Or the transactions below would be savepoints in one that the set-up left open.
            self._connection.commit()
        with self._connection.transaction():
            yield self._connection
            return
        raise RuntimeError("the handler rolled the transaction back")

    def _step(self, connection: Any, task: Task) -> int | None:
        """Returns the entity, if it may have parked events that can run."""
        tables, event = self._parts.tables, task.event
        if tables is None:
            self._handle(connection, task)
        elif task.kind == "sweep":
            self._sweep(connection, tables)
        elif event is not None and task.failures >= self._parts.options.attempts:
            self._bury(connection, tables, task, event)
        elif event is not None and task.kind != "take":
            verdict, entity, _ = tables.admit(connection, task.kind, event)
            if verdict == "handle":
                self._handle(connection, task)
            elif verdict == "aside":
                _log.warning("%s is kept aside, since its number is wrong. See `outfall inbox list`.", event)
            return entity if verdict == "ready" else None
        elif taken := tables.take(connection, task.entity):
            task.failures = task.failures if task.number == taken[0] else 0
            task.number, task.event = taken
            self._handle(connection, task)
            return task.entity
        return None

    def _handle(self, connection: Any, task: Task) -> None:
        self._has_reached_handler = True
        assert task.event is not None
        members = read(task.event.headers)
        token = attach(baggage.context_of(members)) if members else None
        try:
            require_done(self._parts.handler(task.event, connection))
        finally:
            if token is not None:
                detach(token)
        # Postgres would answer COMMIT with a rollback, and no error.
        if connection is not None and connection.info.transaction_status.name != "INTRANS":
            raise RuntimeError("the handler returned from a transaction that had failed or ended")

    def _bury(self, connection: Any, tables: Tables, task: Task, event: Event) -> None:
        gate, letters, entity, number = self._parts.gate, self._parts.letters, task.entity, task.number
        if task.kind == "handle":
            _, entity, number = tables.admit(connection, "park", event)
        if letters is not None and tables.bury(connection, entity, number, task.cause):
            letters.send(
                event, headers_for(event, gate.baseline_group, gate.sandbox, task.failures, task.cause)
            )
            _log.error("%s is a dead letter, and holds its entity. See `outfall inbox list`.", event)

    def _sweep(self, connection: Any, tables: Tables) -> None:
        crew, options = self._parts.crew, self._parts.options
        assigned_at, since = crew.assigned_at, time.monotonic() - options.gap_timeout
        settled = [place for place, at in assigned_at.items() if max(at, crew.disturbed_at) <= since]
        for entity, topic, partition, name, complaint in tables.sweep(connection, list(assigned_at), settled):
            if complaint is None:
                crew.add_chore((topic, partition), (topic, name), Task("take", entity=entity))
            elif options.on_gap == "fail":
                raise ProcessingError(complaint)
            else:
                _log.warning("%s", complaint)


def refusal(error: Exception) -> str:
    is_missing = (getattr(error, "sqlstate", None) or "").startswith(("3F", "42"))
    fix = " Apply what `outfall policy --consumer GROUP --format postgres` prints." if is_missing else ""
    return f"the database cannot be used: {_summary(error).rstrip('.')}.{fix}"


def _summary(error: Exception) -> str:
    """Without the server's detail, which may quote a row."""
    kind, line = type(error).__name__, str(error).partition("\n")[0]
    # psycopg's parser quotes the URL, with its password.
    is_of_url = kind == "ProgrammingError" and getattr(error, "sqlstate", None) is None
    return f"{kind}: {'its URL cannot be read' if is_of_url else line}"
