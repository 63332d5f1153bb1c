"""Runs the tasks of the work queue, and decides what follows a failure.

A task runs in steps. Each step is one transaction, and the task advances only after that transaction commits.
A failure uses up one of an event's attempts only if the handler was called. A database outage therefore
creates no dead letters.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opentelemetry.context import attach, detach

from ..context import baggage
from ..context.headers import read
from ..event import Event, ProcessingError
from ..sandboxes.gate import Gate
from ..subscription import reject_awaitable
from .dead_letters import DeadLetterProducer, dead_letter_headers, sanitize_cause
from .inbox_store import InboxStore
from .options import Options
from .work_queue import Task, WorkQueue

# The SQLSTATE classes that a retry cannot fix, such as 28 (login refused) and 42 (missing object or
# permission).
_PERMANENT_SQLSTATE_CLASSES = ("0A", "22", "23", "28", "3D", "3F", "42", "54", "P0")

_log = logging.getLogger("outfall_kit")


@dataclass(frozen=True)
class WorkerContext:
    """The state that all workers of a processor share."""

    options: Options
    gate: Gate
    work_queue: WorkQueue
    handler: Callable[[Event, Any], object]
    connect: Callable[[], Any] | None
    store: InboxStore | None
    dead_letters: DeadLetterProducer | None


class Worker:
    """One worker thread's state, including its database connection."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._connection: Any = None
        self._has_reached_handler = False

    def work(self) -> None:
        try:
            self._context.work_queue.work(self._run_step)
        finally:
            self.close()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def check_database(self) -> None:
        """Checks the connection, and tests the kit's SQL functions with a sweep of no partitions."""
        with self._transaction() as connection:
            if self._context.store is not None:
                self._context.store.sweep(connection, [], [])

    def _run_step(self, task: Task) -> float | None:
        """Runs the task's next step. Returns the seconds until the one after it, or None if the task is
        finished.
        """
        self._has_reached_handler = False
        try:
            with self._transaction() as connection:
                next_entity = self._step(connection, task)
        except Exception as error:
            if self._has_reached_handler:
                return self._on_handler_failure(task, error)
            return self._on_outage(task, error)
        if next_entity is None:
            return None
        task.kind = "take"
        task.entity = next_entity
        task.failures = 0
        task.outages = 0
        return 0.0

    def _on_handler_failure(self, task: Task, error: Exception) -> float:
        """Counts a failed attempt. Returns the pause before the next step, or raises to stop."""
        options = self._context.options
        kind = type(error).__name__
        task.failures += 1
        task.cause = sanitize_cause(f"{kind}: {error}")
        _log.warning(
            "attempt %d of %d at %s failed with %s", task.failures, options.attempts, task.event, kind
        )
        if task.failures < options.attempts:
            return options.pause_after(task.failures)
        if self._context.dead_letters is None:
            raise ProcessingError(
                f"the handler has given up on {task.event}. Fix the handler, or set a dead-letter topic."
            ) from error
        # The next step stores the event as a dead letter.
        return 0.0

    def _on_outage(self, task: Task, error: Exception) -> float:
        """Returns the pause after a failure outside the handler, or raises to stop the processor."""
        if isinstance(error, ProcessingError):
            raise error
        if _sqlstate(error).startswith(_PERMANENT_SQLSTATE_CLASSES):
            raise ProcessingError(describe_database_error(error)) from None
        task.outages += 1
        self._context.work_queue.interrupted_at = time.monotonic()
        _log.warning("retrying after %s", _summary(error))
        return min(0.1 * (1 << min(task.outages - 1, 10)), 5.0)

    @contextmanager
    def _transaction(self) -> Iterator[Any]:
        if self._context.connect is None:
            yield None
            return
        if self._connection is None or self._connection.closed:
            self._connection = self._context.connect()
            # If `connect` left a transaction open, each of ours would only be a savepoint inside it.
            self._connection.commit()
        with self._connection.transaction():
            yield self._connection
            return
        # psycopg swallows its Rollback exception, so a handler that raises it ends up here.
        raise RuntimeError("the handler rolled the transaction back")

    def _step(self, connection: Any, task: Task) -> int | None:
        """Does a step's work. Returns the id of its entity if that may have parked events that can run."""
        store = self._context.store
        event = task.event
        if store is None:
            self._call_handler(connection, task)
        elif task.kind == "sweep":
            self._sweep(connection, store)
        elif event is not None and task.failures >= self._context.options.attempts:
            self._store_dead_letter(connection, store, task, event)
        elif event is not None and task.kind != "take":
            admission = store.admit(connection, task.kind, event)
            if admission.verdict == "handle":
                self._call_handler(connection, task)
            elif admission.verdict == "aside":
                _log.warning(
                    "%s was set aside, because its sequence number is late or invalid. "
                    "See `outfall inbox list`.",
                    event,
                )
            return admission.entity if admission.verdict == "ready" else None
        elif taken := store.take(connection, task.entity):
            # A different event gets a full set of attempts.
            if task.parked_number != taken.parked_number:
                task.failures = 0
            task.parked_number = taken.parked_number
            task.event = taken.event
            self._call_handler(connection, task)
            return task.entity
        return None

    def _call_handler(self, connection: Any, task: Task) -> None:
        self._has_reached_handler = True
        assert task.event is not None
        members = read(task.event.headers)
        token = attach(baggage.context_of(members)) if members else None
        try:
            reject_awaitable(self._context.handler(task.event, connection))
        finally:
            if token is not None:
                detach(token)
        # If the handler ignored an SQL error, Postgres would answer COMMIT with a silent rollback.
        if connection is not None and connection.info.transaction_status.name != "INTRANS":
            raise RuntimeError("the handler returned from a transaction that had failed or ended")

    def _store_dead_letter(self, connection: Any, store: InboxStore, task: Task, event: Event) -> None:
        """Parks the event as a dead letter, and sends it to the dead-letter topic before the commit."""
        gate = self._context.gate
        dead_letters = self._context.dead_letters
        entity = task.entity
        parked_number = task.parked_number
        if task.kind == "handle":
            _, entity, parked_number = store.admit(connection, "park", event)
        if dead_letters is not None and store.bury(connection, entity, parked_number, task.cause):
            headers = dead_letter_headers(event, gate.baseline_group, gate.sandbox, task.failures, task.cause)
            dead_letters.send(event, headers)
            _log.error("%s is a dead letter, and blocks its entity. See `outfall inbox list`.", event)

    def _sweep(self, connection: Any, store: InboxStore) -> None:
        """Queues a task for each entity that is ready to run, and reports the gaps that have timed out."""
        work_queue = self._context.work_queue
        options = self._context.options
        assigned = work_queue.assigned_at
        cutoff = time.monotonic() - options.gap_timeout
        settled = [
            partition_id
            for partition_id, assigned_at in assigned.items()
            if max(assigned_at, work_queue.interrupted_at) <= cutoff
        ]
        for due in store.sweep(connection, list(assigned), settled):
            if due.gap_message is None:
                lane = (due.topic, due.name)
                work_queue.add_if_lane_idle((due.topic, due.partition), lane, Task("take", entity=due.entity))
            elif options.on_gap == "fail":
                raise ProcessingError(due.gap_message)
            else:
                _log.warning("%s", due.gap_message)


def describe_database_error(error: Exception) -> str:
    """Describes a permanent database failure, with a fix if an object or a permission is missing."""
    is_missing = _sqlstate(error).startswith(("3F", "42"))
    fix = " Apply what `outfall policy --consumer GROUP --format postgres` prints." if is_missing else ""
    return f"the database cannot be used: {_summary(error).rstrip('.')}.{fix}"


def _sqlstate(error: Exception) -> str:
    """Returns the error's SQLSTATE, or "" if the error did not come from the server."""
    return getattr(error, "sqlstate", None) or ""


def _summary(error: Exception) -> str:
    """Returns the error's type and first line. Later lines hold Postgres's detail, which can quote a row."""
    kind = type(error).__name__
    # psycopg's error for a malformed URL quotes the URL, with its password.
    if kind == "ProgrammingError" and not _sqlstate(error):
        return f"{kind}: its URL cannot be read"
    first_line = str(error).partition("\n")[0]
    return f"{kind}: {first_line}"
