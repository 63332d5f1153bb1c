"""The processor, which handles each event once and in order, with retries and dead letters.

`dispatcher` polls Kafka and fills the `work_queue`, whose `window` decides which record may run next. Each
`worker` calls the handler in a transaction, and uses `inbox_store` and `dead_letters`. This module starts
them.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from confluent_kafka import Consumer

from ..event import Event
from ..settings import Settings, SetupError
from ..subscription import open_gate, reject_async_handler
from .dead_letters import DeadLetterProducer
from .dispatcher import Dispatcher
from .inbox_store import InboxStore
from .options import Options
from .window import Window
from .work_queue import WorkQueue
from .worker import Worker, WorkerContext, describe_database_error

if TYPE_CHECKING:
    from psycopg import Connection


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
        self._config = config
        self._options = options or Options()
        self._settings = settings
        self._topics = [topics] if isinstance(topics, str) else list(topics)
        if self._options.dead_letter_topic in self._topics:
            raise SetupError("the consumer reads its own dead-letter topic. Use a separate topic.")
        self._work_queue = WorkQueue(Window(self._options.max_in_flight, self._options.max_in_flight_bytes))

    def run(self, handler: Callable[[Event], object]) -> None:
        """Calls `handler` for each event, without a database. The inbox, the guard and dead letters must be
        off.

        Returns after `stop()`, or when this sandbox has ended. Raises ProcessingError if the handler fails on
        its last attempt.
        """
        if self._options.needs_database:
            raise SetupError("the inbox, the guard and dead letters need a database. Use run_in.")
        reject_async_handler(handler)
        self._run(None, lambda event, _: handler(event))

    def run_in(
        self, connect: Callable[[], "Connection[Any]"], handler: Callable[[Event, "Connection[Any]"], object]
    ) -> None:
        """Like `run`, but handles each event in a database transaction.

        The processor commits if the handler returns, and rolls back if it raises. The handler must do
        neither. Each worker calls `connect` for its own connection, and closes that connection when it ends.
        """
        reject_async_handler(handler)
        self._run(connect, handler)

    def stop(self) -> None:
        """Asks the processor to stop. Safe to call from a signal handler or any thread.

        The processor waits up to 30 s for running handlers, commits its offsets and leaves the group.
        """
        self._work_queue.is_stopping = True

    def _run(self, connect: Callable[[], Any] | None, handler: Callable[[Event, Any], object]) -> None:
        options = self._options
        work_queue = self._work_queue
        gate, config = open_gate(self._config, self._settings)
        with ExitStack() as stack:
            stack.callback(gate.close)
            store = None
            if options.needs_database:
                store = InboxStore(gate.baseline_group, gate.sandbox, options)
            dead_letters = None
            if options.dead_letter_topic is not None:
                dead_letters = DeadLetterProducer(config, options.dead_letter_topic)
            context = WorkerContext(options, gate, work_queue, handler, connect, store, dead_letters)
            try:
                with closing(Worker(context)) as worker:
                    worker.check_database()
            except Exception as error:
                raise SetupError(describe_database_error(error)) from None
            consumer = stack.enter_context(closing(Consumer(config)))
            dispatcher = Dispatcher(consumer, gate, work_queue, options)
            stack.callback(dispatcher.close)
            for number in range(options.workers):
                threading.Thread(target=Worker(context).work, name=f"outfall-{number}", daemon=True).start()
            dispatcher.run(self._topics)
        if work_queue.failure is not None:
            raise work_queue.failure
