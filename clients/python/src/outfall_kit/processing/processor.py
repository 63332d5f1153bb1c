"""The processor whose workers are threads."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeVar

from ..coroutines import run_blocking
from ..event import Event
from ..settings import Settings
from ..subscription import reject_async_handler
from .options import Options
from .pipeline import Pipeline
from .worker import Application, Worker

_Connection = TypeVar("_Connection")


class Processor:
    """A consumer that handles each entity's events in order, and retries those that fail.

    An entity is one Kafka key on one topic. `options` enables the inbox, the sequence guard, parallel workers
    and dead letters. Pass the baseline's `config` in every version. `settings` selects the version, and
    defaults to `Settings.from_env()`. A processor can run only once.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        topics: Sequence[str],
        options: Options | None = None,
        settings: Settings | None = None,
    ) -> None:
        self._pipeline = Pipeline(config, topics, options, settings)

    def run(self, handler: Callable[[Event], object]) -> None:
        """Calls `handler` for each event, without a database. The inbox, the guard and dead letters must be
        off.

        Returns after `stop()`, or when this sandbox has ended. Raises ProcessingError if the handler fails on
        its last attempt.
        """
        self._pipeline.reject_database_options()
        reject_async_handler(handler)
        self._run(Application(lambda event, _: handler(event), None, is_async=False))

    def run_in(
        self, connect: Callable[[], _Connection], handler: Callable[[Event, _Connection], object]
    ) -> None:
        """Like `run`, but handles each event in a database transaction, which has the event's baggage and
        trace.

        The processor commits if the handler returns, and rolls back if it raises. The handler must do
        neither.

        `connect` is SQLAlchemy's `sessionmaker`, or a function that opens a psycopg connection. With a
        sessionmaker, each attempt gets a new session. With a function, each worker calls it for its own
        connection, and closes that connection when it ends.
        """
        reject_async_handler(handler)
        self._run(Application(handler, connect, is_async=False))

    def stop(self) -> None:
        """Asks the processor to stop. Safe to call from a signal handler or any thread.

        The processor waits up to 30 s for running handlers, commits its offsets and leaves the group.
        """
        self._pipeline.work_queue.is_stopping = True

    def _run(self, application: Application) -> None:
        with closing(self._pipeline) as pipeline:
            context = pipeline.open()
            run_blocking(Worker(context, application).check_database())
            for number in range(pipeline.options.workers):
                worker = Worker(context, application)
                threading.Thread(
                    target=self._work, args=(worker,), name=f"outfall-{number}", daemon=True
                ).start()
            pipeline.dispatch(context)
        pipeline.raise_failure()

    def _work(self, worker: Worker) -> None:
        work_queue = self._pipeline.work_queue
        while not work_queue.is_stopping:
            job = work_queue.take_or_wait()
            if job is None:
                continue
            try:
                pause = run_blocking(worker.run_step(job.task))
            except BaseException as failure:
                work_queue.abandon(job, failure)
            else:
                work_queue.complete_step(job, pause)
        run_blocking(worker.close())
