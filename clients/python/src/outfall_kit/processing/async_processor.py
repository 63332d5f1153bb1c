"""The processor whose workers are asyncio tasks.

Kafka's client blocks, so the pipeline runs on a thread of its own. That thread runs its calls in order, and
so `close` always follows `open` and `dispatch`, even if the task that awaited them was cancelled.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar, overload

from opentelemetry.context import Context, attach

from ..event import Event, ProcessingError
from ..settings import Settings
from .options import Options
from .pipeline import Pipeline
from .work_queue import HANDLER_GRACE_PERIOD, WorkQueue
from .worker import Application, Worker

_Connection = TypeVar("_Connection")


class AsyncProcessor:
    """A `Processor` for asyncio, with the same arguments and guarantees. It never blocks the event loop.

    If you cancel `run` or `run_in`, the running handlers are cancelled and their transactions roll back. The
    processor then commits the offsets of the finished records, and leaves the group.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        topics: Sequence[str],
        options: Options | None = None,
        settings: Settings | None = None,
    ) -> None:
        self._pipeline = Pipeline(config, topics, options, settings)

    async def run(self, handler: Callable[[Event], Awaitable[object]]) -> None:
        """Awaits `handler` for each event, without a database. The inbox, the guard and dead letters must be
        off.

        Returns after `stop()`, or when this sandbox has ended. Raises ProcessingError if the handler fails on
        its last attempt.
        """
        self._pipeline.reject_database_options()
        await self._run(Application(lambda event, _: handler(event), None, is_async=True))

    @overload
    async def run_in(
        self,
        connect: Callable[[], Awaitable[_Connection]],
        handler: Callable[[Event, _Connection], Awaitable[object]],
    ) -> None: ...
    @overload
    async def run_in(
        self, connect: Callable[[], _Connection], handler: Callable[[Event, _Connection], Awaitable[object]]
    ) -> None: ...
    async def run_in(
        self, connect: Callable[[], object], handler: Callable[[Event, Any], Awaitable[object]]
    ) -> None:
        """Like `run`, but handles each event in a database transaction, as `Processor.run_in` does.

        `connect` is SQLAlchemy's `async_sessionmaker`, or a function that opens an async connection of
        psycopg or asyncpg.
        """
        await self._run(Application(handler, connect, is_async=True))

    def stop(self) -> None:
        """Asks the processor to stop. Safe to call from a signal handler or any thread.

        The processor waits up to 30 s for running handlers, commits its offsets and leaves the group.
        """
        self._pipeline.work_queue.is_stopping = True

    async def _run(self, application: Application) -> None:
        pipeline = self._pipeline
        loop = asyncio.get_running_loop()
        thread = ThreadPoolExecutor(1, "outfall-dispatcher")
        workers = _WorkerTasks(pipeline.work_queue)
        try:
            context = await loop.run_in_executor(thread, pipeline.open)
            await Worker(context, application).check_database()
            for _ in range(pipeline.options.workers):
                workers.start(Worker(context, application))
            await loop.run_in_executor(thread, pipeline.dispatch, context)
        except asyncio.CancelledError:
            workers.cancel()
            raise
        finally:
            self.stop()
            closed = loop.run_in_executor(thread, pipeline.close)
            thread.shutdown(wait=False)
            try:
                # Until the workers have started, there is no offset to commit. `open` may still be waiting
                # for its sandbox then, which must not delay a cancellation.
                if workers.has_started:
                    await asyncio.shield(closed)
            finally:
                workers.cancel()
                await workers.wait()
        pipeline.raise_failure()


class _WorkerTasks:
    """Runs the workers as tasks, and wakes one of them when the work queue gets a job."""

    def __init__(self, work_queue: WorkQueue) -> None:
        self._work_queue = work_queue
        self._loop = asyncio.get_running_loop()
        self._tasks: list[asyncio.Task[None]] = []
        # Each idle worker waits for one of these futures.
        self._idle: deque[asyncio.Future[None]] = deque()
        self._is_cancelled = False
        work_queue.on_work = self._wake_from_any_thread

    @property
    def has_started(self) -> bool:
        return bool(self._tasks)

    def start(self, worker: Worker) -> None:
        self._tasks.append(asyncio.create_task(self._work(worker), name=f"outfall-{len(self._tasks)}"))

    def cancel(self) -> None:
        """Cancels each task only once, so that a second call does not interrupt its rollback."""
        if not self._is_cancelled:
            self._is_cancelled = True
            for task in self._tasks:
                task.cancel()

    async def wait(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=HANDLER_GRACE_PERIOD)

    async def _work(self, worker: Worker) -> None:
        # A task inherits the baggage and the span of its creator, but they must not pass for those of an
        # event.
        attach(Context())
        try:
            while not self._work_queue.is_stopping:
                await self._run_next_job(worker)
        finally:
            # If another party cancelled this task, the processor must not go on without its worker.
            self._work_queue.is_stopping = True
            await worker.close()

    async def _run_next_job(self, worker: Worker) -> None:
        job = self._work_queue.take()
        if job is None:
            await self._wait_for_work()
            return
        try:
            pause = await worker.run_step(job.task)
        except asyncio.CancelledError:
            # A handler also gets this error if it awaits a task that another party has cancelled.
            unexpected = ProcessingError(f"the work on {job.task.event} was cancelled. Restart the consumer.")
            self._work_queue.abandon(job, None if self._is_cancelled else unexpected)
            raise
        except BaseException as failure:
            self._work_queue.abandon(job, failure)
        else:
            self._work_queue.complete_step(job, pause)
            # A handler that never suspends would otherwise keep the event loop for a whole backlog.
            await asyncio.sleep(0)

    async def _wait_for_work(self) -> None:
        woken: asyncio.Future[None] = self._loop.create_future()
        self._idle.append(woken)
        try:
            await asyncio.wait([woken], timeout=self._work_queue.idle_seconds())
        finally:
            if not woken.done():
                self._idle.remove(woken)

    def _wake_from_any_thread(self) -> None:
        # This raises if the event loop was closed while the dispatcher was stopping.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if self._idle:
            self._idle.popleft().set_result(None)
