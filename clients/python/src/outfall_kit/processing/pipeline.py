"""The parts of a processor that talk to Kafka and the route map. Both processors use them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from confluent_kafka import Consumer

from ..settings import Settings, SetupError
from ..subscription import open_gate
from .dead_letters import DeadLetterProducer
from .dispatcher import Dispatcher
from .inbox_store import InboxStore
from .options import Options
from .window import Window
from .work_queue import WorkQueue
from .worker import WorkerContext


class Pipeline:
    """Call `open`, `dispatch` and `close` in that order, on one thread. Each of them blocks."""

    def __init__(
        self,
        config: Mapping[str, Any],
        topics: Sequence[str],
        options: Options | None,
        settings: Settings | None,
    ) -> None:
        self.options = options or Options()
        self.work_queue = WorkQueue(Window(self.options.max_in_flight, self.options.max_in_flight_bytes))
        self._config = config
        self._consumer_config: dict[str, Any] = {}
        self._settings = settings
        self._topics = [topics] if isinstance(topics, str) else list(topics)
        self._resources = ExitStack()
        if self.options.dead_letter_topic in self._topics:
            raise SetupError("the consumer reads its own dead-letter topic. Use a separate topic.")

    def reject_database_options(self) -> None:
        if self.options.needs_database:
            raise SetupError("the inbox, the guard and dead letters need a database. Use run_in.")

    def open(self) -> WorkerContext:
        """Opens the gate and checks the dead-letter topic. The consumer does not join its group yet."""
        options = self.options
        gate, self._consumer_config = open_gate(self._config, self._settings)
        self._resources.callback(gate.close)
        store = None
        if options.needs_database:
            store = InboxStore(gate.baseline_group, gate.sandbox, options)
        dead_letters = None
        if options.dead_letter_topic is not None:
            dead_letters = DeadLetterProducer(self._config, options.dead_letter_topic)
        return WorkerContext(options, gate, self.work_queue, store, dead_letters)

    def dispatch(self, context: WorkerContext) -> None:
        """Fills the work queue until it is stopped or the sandbox ends."""
        consumer = self._resources.enter_context(closing(Consumer(self._consumer_config)))
        dispatcher = Dispatcher(consumer, context.gate, self.work_queue, self.options)
        self._resources.callback(dispatcher.close)
        dispatcher.run(self._topics)

    def close(self) -> None:
        """Stops the workers, waits for running handlers, commits the offsets and leaves the group."""
        self.work_queue.is_stopping = True
        self._resources.close()

    def raise_failure(self) -> None:
        """Raises the failure that stopped the workers, if there was one."""
        if self.work_queue.failure is not None:
            raise self.work_queue.failure
