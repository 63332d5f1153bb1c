"""A consumer that passes its handler only the records that this version owns.

An offset is stored for the next commit only after its record was handled or skipped. If a record's owner is
not known yet, the consumer seeks back to the record and pauses its partition, so that no later offset can be
stored.
"""

import time
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any

from confluent_kafka import Consumer, KafkaException, Message, TopicPartition
from opentelemetry.context import Context, attach, detach, get_current

from .context import baggage
from .context.headers import ROUTING_KEY, scan
from .context.spans import has_sdk, process_span
from .event import Event, headers_of
from .processing.window import PartitionId
from .sandboxes.gate import Decision, Gate
from .settings import Settings
from .subscription import (
    open_gate,
    raise_or_log,
    reject_async_handler,
    reject_awaitable,
    rewind_to,
    subscribe,
)

_MAX_BATCH_SIZE = 500
# A slow handler gets smaller batches, so that offsets are stored and Kafka is polled about this often.
_BATCH_SECONDS = 0.5
_MAX_CONTEXTS = 1024
# The longest poll while a partition is paused, so that the partition resumes promptly.
_TICK = 0.02
_LONGEST_POLL = 0.2
_NO_KEYS: Container[str | None] = ()

Handler = Callable[[Message], object]


class GatedConsumer:
    """A Kafka consumer that handles only the records that this version owns, at least once each.

    Pass the baseline's `config` in every version. `settings` selects the version, and defaults to
    `Settings.from_env()`. This class does not drop duplicates. Use `Processor` for that.
    """

    gate: Gate
    """The gate, which knows this version's group and sandbox."""
    inner: Consumer
    """The underlying consumer, for metadata and statistics. Records that you poll from it bypass the gate."""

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
        # The offset of the record that each paused partition is waiting on.
        self._paused: dict[PartitionId, int] = {}
        self._is_stopping = False
        self._batch_size = 1
        # The contexts that were derived from `_outer_context`, by the `id()` of their baggage members. Each
        # entry also holds the members, so that Python cannot reuse their id.
        self._contexts: dict[int, tuple[object, Context]] = {}
        self._outer_context: Context | None = None

    def run(self, handler: Handler) -> None:
        """Calls `handler` for each record that this version owns, in the record's baggage and trace.

        Returns after `stop()`, or when this sandbox has been released. An exception from the handler
        propagates.
        """
        while not (self._is_stopping or self.gate.has_ended):
            self.poll(handler, _LONGEST_POLL)

    def stop(self) -> None:
        """Makes `run` return after the current record. Safe to call from a signal handler or any thread."""
        self._is_stopping = True

    def poll(self, handler: Handler, timeout: float = 1.0) -> None:
        """Handles one batch of records, and waits up to `timeout` seconds if there are none.

        If the handler raises, the next call delivers the same record again.
        """
        reject_async_handler(handler)
        if self.gate.has_ended:
            self.inner.unsubscribe()
            time.sleep(timeout if timeout >= 0 else _LONGEST_POLL)
            return
        for (topic, partition), offset in list(self._paused.items()):
            if self.gate.is_sealed(topic, partition, offset):
                self.inner.resume([TopicPartition(topic, partition)])
                del self._paused[topic, partition]
        messages = self.inner.consume(self._batch_size, 0)
        if not messages:
            # `consume` would wait for a full batch, whereas `poll` returns at the first record.
            first = self.inner.poll(min(timeout, _TICK) if self._paused else timeout)
            if first is None:
                return
            messages = [first]
        started_at = time.monotonic()
        self._deliver(messages, handler)
        elapsed = time.monotonic() - started_at + 1e-9
        ideal_size = int(len(messages) * _BATCH_SECONDS / elapsed)
        self._batch_size = max(1, min(ideal_size, 2 * self._batch_size, _MAX_BATCH_SIZE))

    def _deliver(self, messages: list[Any], handler: Handler) -> None:
        """Passes a batch through the gate to the handler.

        The loop is written inline, because each function call in it measurably lowers the throughput.
        """
        is_baseline = self.gate.sandbox is None
        needs_spans = has_sdk()
        now = time.monotonic
        deadline = now() + 4 * _BATCH_SECONDS
        outer_context = get_current()
        if outer_context is not self._outer_context or len(self._contexts) > _MAX_CONTEXTS:
            self._outer_context = outer_context
            self._contexts = {}
        contexts = self._contexts

        consumed = 0
        waiting: dict[PartitionId, int] = {}
        next_offsets: dict[PartitionId, int] = {}
        # The gate's `free_range` of one partition, which decides most records without a call to the gate.
        range_partition: PartitionId | None = None
        seal = 0
        claimed_keys = _NO_KEYS

        # Each record's context replaces the previous one, and this one token undoes them all.
        token = attach(outer_context)
        attached_context = outer_context
        try:
            for message in messages:
                if self._is_stopping or now() > deadline:
                    break
                partition_id = (message.topic(), message.partition())
                offset = message.offset()
                if message.error() is not None:
                    raise_or_log(message.error())
                elif not waiting or partition_id not in waiting:
                    members, has_trace = scan(headers_of(message))
                    context = outer_context
                    is_owned = is_baseline
                    if members:
                        if partition_id != range_partition:
                            range_partition = partition_id
                            seal, claimed_keys = self.gate.free_range(*partition_id)
                        key = members.get(ROUTING_KEY)
                        if offset >= seal or key in claimed_keys:
                            is_owned = self._decide_or_defer(partition_id, offset, key, waiting)
                            # The gate may have fetched a newer snapshot, so read the range again.
                            range_partition = None
                        cached = contexts.get(id(members))
                        if cached is None:
                            cached = contexts[id(members)] = (members, baggage.context_of(members))
                        context = cached[1]
                    if is_owned:
                        if context is not attached_context:
                            attached_context = context
                            attach(context)
                        if needs_spans or has_trace:
                            with process_span(Event.of(message), self.gate.group):
                                reject_awaitable(handler(message))
                        elif (result := handler(message)) is not None:
                            reject_awaitable(result)
                    next_offsets[partition_id] = offset + 1
                consumed += 1
        finally:
            detach(token)
            # In a partition that must wait, the offset to store is that of the waiting record.
            self._finish_batch(next_offsets | waiting, messages[consumed:], waiting)

    def _decide_or_defer(
        self, partition_id: PartitionId, offset: int, key: str | None, waiting: dict[PartitionId, int]
    ) -> bool:
        """Returns whether to handle the record now. If its owner is not known yet, adds it to `waiting`."""
        decision = self.gate.decide_patiently(*partition_id, offset, key)
        if decision is Decision.WAIT:
            waiting[partition_id] = offset
        return decision is Decision.PROCESS

    def _finish_batch(
        self, next_offsets: dict[PartitionId, int], unhandled: list[Any], waiting: dict[PartitionId, int]
    ) -> None:
        """Stores the offsets, pauses the waiting partitions, and seeks back to the unhandled records."""
        for partition_id, offset in next_offsets.items():
            # This fails if the partition was revoked. Its new owner then receives the records again.
            with suppress(KafkaException):
                self.inner.store_offsets(offsets=[TopicPartition(*partition_id, offset)])
        first_unhandled: dict[PartitionId, int] = {}
        for message in unhandled:
            if message.error() is None:
                first_unhandled.setdefault((message.topic(), message.partition()), message.offset())
        if waiting:
            self.inner.pause([TopicPartition(*partition_id) for partition_id in waiting])
            self._paused |= waiting
        for partition_id, offset in (first_unhandled | waiting).items():
            rewind_to(self.inner, partition_id, offset)

    def close(self) -> None:
        """Commits the stored offsets, and leaves the group."""
        self.gate.close()
        self.inner.close()

    def __enter__(self) -> "GatedConsumer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
