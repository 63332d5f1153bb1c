"""The whole way of a record: the gate, a lane for its entity, the inbox, the guard, the handler, and retries."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Any

from confluent_kafka import Consumer, KafkaException, TopicPartition

from .crew import Crew, Task
from .event import Event
from .gate import Decision, Gate
from .headers import ROUTING_KEY, read
from .letters import Letters
from .options import Options
from .settings import Settings, SetupError
from .steps import Parts, Steps, refusal
from .subscription import open_gate, put_back, report, require_plain, subscribe
from .tables import Tables
from .window import Place, Window

if TYPE_CHECKING:
    from psycopg import Connection

_TICK = 0.05
# Also the longest time between two polls while the window is full.
_SWEEP_INTERVAL = 1.0


class Processor:
    """`config` is the baseline's, and the environment says which version this is. It runs once."""

    def __init__(
        self,
        config: Mapping[str, Any],
        topics: Sequence[str],
        options: Options | None = None,
        settings: Settings | None = None,
    ) -> None:
        self._config, self._options, self._settings = config, options or Options(), settings
        self._topics = [topics] if isinstance(topics, str) else list(topics)
        if self._options.dead_letter_topic in self._topics:
            raise SetupError("the dead-letter topic is among those that are read. Give it one of its own.")
        self._crew = Crew(Window(self._options.max_in_flight, self._options.max_in_flight_bytes))

    def run(self, handler: Callable[[Event], object]) -> None:
        """Without a database. It returns after stop() or the end of its sandbox, or raises ProcessingError."""
        if self._options.needs_tables:
            raise SetupError("the inbox, the guard and dead letters need a database. Use run_in.")
        require_plain(handler)
        self._run(None, lambda event, _: handler(event))

    def run_in(
        self, connect: Callable[[], "Connection[Any]"], handler: Callable[[Event, "Connection[Any]"], object]
    ) -> None:
        """As `run`, with each event in a transaction. Each worker keeps one connection, and closes it."""
        require_plain(handler)
        self._run(connect, handler)

    def stop(self) -> None:
        """May be called from a signal handler, or from any thread."""
        self._crew.is_stopping = True

    def _run(self, connect: Callable[[], Any] | None, handler: Callable[[Event, Any], object]) -> None:
        options, crew = self._options, self._crew
        gate, config = open_gate(self._config, self._settings)
        with ExitStack() as stack:
            stack.callback(gate.close)
            tables = Tables(gate.baseline_group, gate.sandbox, options) if options.needs_tables else None
            letters = (
                None if options.dead_letter_topic is None else Letters(config, options.dead_letter_topic)
            )
            parts = Parts(options, gate, crew, handler, connect, tables, letters)
            try:
                with closing(Steps(parts)) as first:
                    first.check()
            except Exception as error:
                raise SetupError(refusal(error)) from None
            consumer = stack.enter_context(closing(Consumer(config)))
            dispatcher = _Dispatcher(consumer, gate, crew, options)
            stack.callback(dispatcher.end)
            for number in range(options.workers):
                threading.Thread(target=Steps(parts).work, name=f"outfall-{number}", daemon=True).start()
            dispatcher.run(self._topics)
        if crew.failure is not None:
            raise crew.failure


class _Dispatcher:
    """Feeds the window from Kafka. A record that the gate or a full window makes wait is put back."""

    def __init__(self, consumer: Consumer, gate: Gate, crew: Crew, options: Options) -> None:
        self._consumer, self._gate, self._crew, self._options = consumer, gate, crew, options
        self._paused: dict[Place, int | None] = {}
        """With the offset that must first be sealed, if any."""
        self._stored: dict[Place, int] = {}

    def run(self, topics: list[str]) -> None:
        crew = self._crew
        subscribe(self._consumer, self._gate, topics, on_assign=self._assigned, on_revoke=self._revoked)
        stored_at = swept_at = polled_at = time.monotonic()
        while not (crew.is_stopping or self._gate.has_ended):
            has_room, now = crew.wait_for_room(_TICK), time.monotonic()
            if now - stored_at >= _TICK:
                self._store(crew.offsets())
                self._resume(has_room)
                stored_at = now
            if now - swept_at >= _SWEEP_INTERVAL and self._options.needs_tables:
                crew.add_chore(("", -1), "sweep", Task("sweep"))
                swept_at = now
            if has_room or now - polled_at >= _SWEEP_INTERVAL:
                message, polled_at = self._consumer.poll(_TICK), now
                if message is not None and (error := message.error()) is not None:
                    report(error)
                elif message is not None:
                    self._dispatch(Event.of(message), has_room)

    def end(self) -> None:
        self._crew.is_stopping = True
        self._store(self._crew.revoke(self._crew.assigned_at))

    def _dispatch(self, event: Event, has_room: bool) -> None:
        place, key = (event.topic, event.partition), read(event.headers).get(ROUTING_KEY)
        decision = self._gate.decide_patiently(*place, event.offset, key) if has_room else Decision.WAIT
        lane = None if event.key is None else (event.topic, event.key)
        if decision is Decision.WAIT:
            self._consumer.pause([TopicPartition(*place)])
            put_back(self._consumer, place, event.offset)
            self._paused[place] = event.offset if has_room else None
        elif decision is Decision.PROCESS:
            self._crew.add(place, lane, event, Task("handle", event))
        elif self._options.guard and event.header("sequence") is not None:
            self._crew.add(place, lane, event, Task("pass", event))
        else:
            self._crew.skip(place, event.offset)

    def _resume(self, has_room: bool) -> None:
        for place, offset in list(self._paused.items()):
            self._crew.disturbed_at = time.monotonic()
            if has_room and (offset is None or self._gate.is_sealed(*place, offset)):
                self._consumer.resume([TopicPartition(*place)])
                del self._paused[place]

    def _store(self, offsets: dict[Place, int]) -> None:
        for place, offset in offsets.items() - self._stored.items():
            # It fails where the partition has been lost, and its new owner then has the records.
            with suppress(KafkaException):
                self._consumer.store_offsets(offsets=[TopicPartition(*place, offset)])
        self._stored = offsets

    def _assigned(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        new = {(one.topic, one.partition): time.monotonic() for one in partitions}
        self._crew.assigned_at = self._crew.assigned_at | new

    def _revoked(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        gone = {(one.topic, one.partition) for one in partitions}
        self._crew.assigned_at = {
            place: at for place, at in self._crew.assigned_at.items() if place not in gone
        }
        self._store(self._crew.revoke(gone))
        self._stored = {}
