"""A consumer that hands its handler only the records of its own version.

An offset is stored for the next commit only after its record was handled or skipped. A record that must wait
is put back, and its partition is paused, so that nothing behind it can be stored.
"""

import time
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any

from confluent_kafka import Consumer, KafkaException, Message, TopicPartition
from opentelemetry.context import Context, attach, detach, get_current

from . import baggage
from .event import headers_of
from .gate import Decision, Gate
from .headers import ROUTING_KEY, read
from .settings import Settings
from .subscription import open_gate, put_back, report, require_done, require_plain, subscribe

_BATCH = 500
# A slow handler gets smaller batches, so that offsets are stored and Kafka is polled about this often.
_BATCH_SECONDS = 0.5
_MAX_CONTEXTS = 1024
_TICK = 0.02
_LONGEST_POLL = 0.2
_NO_KEYS: Container[str | None] = ()

Handler = Callable[[Message], object]
Partition = tuple[str, int]


class GatedConsumer:
    """`config` is the baseline's, and the environment says which version this is."""

    gate: Gate
    inner: Consumer
    """For metadata and statistics. Do not poll it."""

    def __init__(
        self, config: Mapping[str, Any], topics: Sequence[str], settings: Settings | None = None
    ) -> None:
        self.gate, config = open_gate(config, settings)
        try:
            self.inner = Consumer(config)
            subscribe(self.inner, self.gate, [topics] if isinstance(topics, str) else topics)
        except BaseException:
            self.gate.close()
            raise
        self._paused: dict[Partition, int] = {}
        self._is_stopping = False
        self._batch = 1
        # Made within `_outer`. By the identity of the members, which are kept so that it stays theirs.
        self._contexts: dict[int, tuple[object, Context]] = {}
        self._outer: Context | None = None

    def run(self, handler: Handler) -> None:
        """Handles records until one fails, stop() is called, or this sandbox has been released."""
        while not (self._is_stopping or self.gate.has_ended):
            self.poll(handler, _LONGEST_POLL)

    def stop(self) -> None:
        """May be called from a signal handler, or from any thread."""
        self._is_stopping = True

    def poll(self, handler: Handler, timeout: float = 1.0) -> None:
        """Handles what has arrived. If the handler raises, its record comes again at the next call."""
        require_plain(handler)
        if self.gate.has_ended:
            self.inner.unsubscribe()
            time.sleep(timeout if timeout >= 0 else _LONGEST_POLL)
            return
        for (topic, partition), offset in list(self._paused.items()):
            if self.gate.is_sealed(topic, partition, offset):
                self.inner.resume([TopicPartition(topic, partition)])
                del self._paused[topic, partition]
        messages = self.inner.consume(self._batch, 0)
        if (
            not messages
            and (first := self.inner.poll(min(timeout, _TICK) if self._paused else timeout)) is not None
        ):
            messages = [first]
        if messages:
            began = time.monotonic()
            self._deliver(messages, handler)
            fitting = int(len(messages) * _BATCH_SECONDS / (time.monotonic() - began + 1e-9))
            self._batch = max(1, min(fitting, 2 * self._batch, _BATCH))

    def _deliver(self, messages: list[Any], handler: Handler) -> None:
        """Every call in this loop shows in the throughput."""
        is_baseline, count, now = self.gate.sandbox is None, 0, time.monotonic
        deadline, outer = now() + 4 * _BATCH_SECONDS, get_current()
        waiting: dict[Partition, int] = {}
        ends: dict[Partition, int] = {}
        if outer is not self._outer or len(self._contexts) > _MAX_CONTEXTS:
            self._outer, self._contexts = outer, {}
        contexts = self._contexts
        here, free_below, claimed = ("", -1), 0, _NO_KEYS
        # Each record's context takes the place of the last, and this token undoes them all.
        token, active = attach(outer), outer
        try:
            for message in messages:
                if self._is_stopping or now() > deadline:
                    break
                place, offset = (message.topic(), message.partition()), message.offset()
                if message.error() is not None:
                    report(message.error())
                elif not waiting or place not in waiting:
                    members, context, is_own = read(headers_of(message)), outer, is_baseline
                    if members:
                        if place != here:
                            here, (free_below, claimed) = place, self.gate.free_range(*place)
                        key = members.get(ROUTING_KEY)
                        if offset >= free_below or key in claimed:
                            is_own, here = self._admit(place, offset, key, waiting), ("", -1)
                        known = contexts.get(id(members))
                        if known is None:
                            known = contexts[id(members)] = (members, baggage.context_of(members))
                        context = known[1]
                    if is_own:
                        if context is not active:
                            attach(active := context)
                        if (result := handler(message)) is not None:
                            require_done(result)
                    ends[place] = offset + 1
                count += 1
        finally:
            detach(token)
            self._conclude(ends | waiting, messages[count:], waiting)

    def _admit(self, place: Partition, offset: int, key: str | None, waiting: dict[Partition, int]) -> bool:
        decision = self.gate.decide_patiently(*place, offset, key)
        if decision is Decision.WAIT:
            waiting[place] = offset
        return decision is Decision.PROCESS

    def _conclude(self, ends: dict[Partition, int], rest: list[Any], waiting: dict[Partition, int]) -> None:
        for place, offset in ends.items():
            # It fails where the partition has been taken away, and its new owner then has the records.
            with suppress(KafkaException):
                self.inner.store_offsets(offsets=[TopicPartition(place[0], place[1], offset)])
        unread = {(it.topic(), it.partition()): it.offset() for it in reversed(rest) if it.error() is None}
        if waiting:
            self.inner.pause([TopicPartition(*place) for place in waiting])
            self._paused |= waiting
        for place, offset in (unread | waiting).items():
            put_back(self.inner, place, offset)

    def close(self) -> None:
        """Commits, and leaves the group."""
        self.gate.close()
        self.inner.close()

    def __enter__(self) -> "GatedConsumer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
