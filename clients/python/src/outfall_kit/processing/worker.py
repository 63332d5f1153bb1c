"""Runs the tasks of the work queue, and decides what follows a failure.

A task runs in steps. Each step is one transaction, and the task advances only after that transaction commits.
A failure uses up one of an event's attempts only if the handler was called. A database outage therefore
creates no dead letters.

Both processors run this code. `coroutines` explains how a thread runs it without an event loop.
"""

import asyncio
import inspect
import logging
import shlex
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from ..context.spans import process_span
from ..database import errors
from ..database.adapter import Adapter, Transaction, TransactionSource
from ..database.libraries import open_source
from ..database.transaction_context import set_context_if_any
from ..event import Event, ProcessingError
from ..sandboxes.gate import Gate
from ..settings import SetupError
from ..subscription import reject_awaitable
from .dead_letters import DeadLetterProducer, dead_letter_headers, sanitize_cause
from .inbox_store import InboxStore
from .options import Options
from .work_queue import Task, WorkQueue

_log = logging.getLogger("outfall_kit")


@dataclass(frozen=True)
class WorkerContext:
    """The state that all workers of a processor share."""

    options: Options
    gate: Gate
    work_queue: WorkQueue
    store: InboxStore | None
    dead_letters: DeadLetterProducer | None


@dataclass(frozen=True)
class Application:
    """What the application passed to `run` or `run_in`."""

    handler: Callable[[Event, Any], object]
    connect: Callable[[], object] | None
    is_async: bool


@dataclass(frozen=True, slots=True)
class _Outcome:
    """What a step did."""

    next_entity: int | None = None
    """The id of the step's entity, if that may have parked events that can run."""
    may_change_parked: bool = False
    """Whether the step, or an earlier delivery of its record, may have changed the number of parked
    events.
    """


class Worker:
    """One worker's state, including its database connection."""

    def __init__(self, context: WorkerContext, application: Application) -> None:
        self._context = context
        self._application = application
        self._source: TransactionSource | None = None
        self._has_reached_handler = False

    async def close(self) -> None:
        if self._source is not None:
            # No transaction is open, so a connection that fails to close loses nothing.
            with suppress(Exception):
                await self._source.close()

    async def check_database(self) -> None:
        """Tests the connection, and the kit's SQL functions with a sweep of no partitions. Then closes it."""
        try:
            async with await self._begin() as transaction:
                if transaction is not None and self._context.store is not None:
                    await self._context.store.sweep(transaction.adapter, [], [])
        except SetupError:
            raise
        except Exception as error:
            raise SetupError(errors.describe_database_error(error)) from None
        finally:
            await self.close()

    async def run_step(self, task: Task) -> float | None:
        """Runs the task's next step. Returns the seconds until the one after it, or None if the task is
        finished. If this raises, the processor must stop.
        """
        self._has_reached_handler = False
        try:
            # If only the report has failed, the step has committed and must not run again.
            if not task.owes_report:
                async with await self._begin() as transaction:
                    outcome = await self._step(transaction, task)
                self._has_reached_handler = False
                self._advance(task, outcome)
            if task.owes_report:
                await self._report_parked()
                task.owes_report = False
        except Exception as error:
            if self._has_reached_handler:
                return self._on_handler_failure(task, error)
            return self._on_outage(task, error)
        return None if task.entity is None else 0.0

    def _advance(self, task: Task, outcome: _Outcome) -> None:
        """Prepares the task for what follows a step that has committed."""
        task.kind = "take"
        task.entity = outcome.next_entity
        task.failures = 0
        task.outages = 0
        task.owes_report = outcome.may_change_parked and self._context.gate.sandbox is not None

    def _on_handler_failure(self, task: Task, error: Exception) -> float:
        """Counts a failed attempt. Returns the pause before the next step, or raises to stop."""
        options = self._context.options
        errors.hide_parameters(error)
        kind = type(error).__name__
        task.failures += 1
        task.cause = sanitize_cause(f"{kind}: {errors.unwrap(error)}")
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
        if errors.is_permanent(error):
            raise ProcessingError(errors.describe_database_error(error)) from None
        task.outages += 1
        self._context.work_queue.interrupted_at = time.monotonic()
        _log.warning("retrying after %s", errors.summarize(error))
        return min(0.1 * (1 << min(task.outages - 1, 10)), 5.0)

    async def _begin(self) -> AbstractAsyncContextManager[Transaction | None]:
        """Connects if necessary, and returns the next transaction. Without a database, the transaction is
        None.
        """
        connect = self._application.connect
        if connect is None:
            return nullcontext()
        if self._source is None or self._source.is_closed:
            self._source = await open_source(connect, self._application.is_async)
        return self._source.begin()

    async def _step(self, transaction: Transaction | None, task: Task) -> _Outcome:
        store = self._context.store
        event = task.event
        if store is None or transaction is None:
            assert event is not None
            await self._call_handler(transaction, event)
            return _Outcome()
        if task.kind == "sweep":
            await self._sweep(transaction.adapter, store)
            return _Outcome()
        if event is not None and task.failures >= self._context.options.attempts:
            await self._store_dead_letter(transaction.adapter, store, task, event)
            return _Outcome(may_change_parked=True)
        if event is not None and task.kind != "take":
            return await self._admit(transaction, store, task, event)
        return await self._take(transaction, store, task)

    async def _admit(self, transaction: Transaction, store: InboxStore, task: Task, event: Event) -> _Outcome:
        """Passes a record from Kafka through the inbox and the guard, and handles it if they let it
        through.
        """
        admission = await store.admit(transaction.adapter, task.kind, event)
        if admission.verdict == "handle":
            await self._call_handler(transaction, event)
            return _Outcome()
        if admission.verdict == "aside":
            _log.warning(
                "%s was set aside, because its sequence number is late or invalid. See `%s`.",
                event,
                self._list_command(),
            )
        next_entity = admission.entity if admission.verdict == "ready" else None
        return _Outcome(next_entity, may_change_parked=task.kind != "pass")

    async def _take(self, transaction: Transaction, store: InboxStore, task: Task) -> _Outcome:
        """Handles the entity's next parked event, if one can run."""
        taken = await store.take(transaction.adapter, task.entity)
        if taken is None:
            return _Outcome(may_change_parked=True)
        # A different event gets a full set of attempts.
        if task.parked_number != taken.parked_number:
            task.failures = 0
        task.parked_number = taken.parked_number
        task.event = taken.event
        await self._call_handler(transaction, taken.event)
        return _Outcome(task.entity, may_change_parked=True)

    async def _call_handler(self, transaction: Transaction | None, event: Event) -> None:
        with process_span(event, self._context.gate.group):
            if transaction is not None:
                await set_context_if_any(transaction.adapter)
            self._has_reached_handler = True
            result = self._application.handler(event, None if transaction is None else transaction.connection)
            if not self._application.is_async:
                reject_awaitable(result)
            elif inspect.isawaitable(result):
                await result
            else:
                raise TypeError("the handler is not async, so it blocks the event loop. Use `async def`.")
            if transaction is not None:
                await transaction.confirm()

    async def _store_dead_letter(self, adapter: Adapter, store: InboxStore, task: Task, event: Event) -> None:
        """Parks the event as a dead letter, and sends it to the dead-letter topic before the commit."""
        gate = self._context.gate
        dead_letters = self._context.dead_letters
        entity = task.entity
        parked_number = task.parked_number
        if task.kind == "handle":
            _, entity, parked_number = await store.admit(adapter, "park", event)
        if dead_letters is not None and await store.bury(adapter, entity, parked_number, task.cause):
            headers = dead_letter_headers(event, gate.baseline_group, gate.sandbox, task.failures, task.cause)
            await self._call_blocking(lambda: dead_letters.send(event, headers))
            _log.error("%s is a dead letter. See `%s`.", event, self._list_command())

    async def _sweep(self, adapter: Adapter, store: InboxStore) -> None:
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
        for due in await store.sweep(adapter, list(assigned), settled):
            if due.gap_message is None:
                lane = (due.topic, due.name)
                work_queue.add_if_lane_idle((due.topic, due.partition), lane, Task("take", entity=due.entity))
            elif options.on_gap == "fail":
                raise ProcessingError(due.gap_message)
            else:
                _log.warning("%s", due.gap_message)

    async def _report_parked(self) -> None:
        """Tells the route map how many events this sandbox has parked, so that `sandbox exec` can fail."""
        store = self._context.store
        async with await self._begin() as transaction:
            assert store is not None and transaction is not None
            parked = await store.count_parked(transaction.adapter)
        await self._call_blocking(lambda: self._context.gate.report_parked(parked.events, parked.as_of_us))

    async def _call_blocking(self, call: Callable[[], None]) -> None:
        if self._application.is_async:
            await asyncio.to_thread(call)
        else:
            call()

    def _list_command(self) -> str:
        gate = self._context.gate
        sandbox = ["--sandbox", gate.sandbox] if gate.sandbox else []
        return shlex.join(["outfall", "inbox", "list", "--service", gate.baseline_group, *sandbox])
