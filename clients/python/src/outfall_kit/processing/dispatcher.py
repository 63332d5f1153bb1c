"""Polls Kafka, adds each record to the work queue, and stores the offsets of finished records.

If the gate cannot decide yet or the window is full, the dispatcher seeks back to the record and pauses its
partition.
"""

import time
from contextlib import suppress

from confluent_kafka import Consumer, KafkaException, TopicPartition

from ..context.headers import ROUTING_KEY, read
from ..event import Event
from ..sandboxes.gate import Decision, Gate
from ..subscription import raise_or_log, rewind_to, subscribe
from .options import Options
from .window import PartitionId
from .work_queue import Task, WorkQueue

_TICK = 0.05
# How often a sweep is queued. It is also the time between polls while the window is full, which keep the
# consumer in its group.
_SWEEP_INTERVAL = 1.0
# A sweep belongs to no real partition.
_NO_PARTITION = ("", -1)


class Dispatcher:
    def __init__(self, consumer: Consumer, gate: Gate, work_queue: WorkQueue, options: Options) -> None:
        self._consumer = consumer
        self._gate = gate
        self._work_queue = work_queue
        self._options = options
        self._paused: dict[PartitionId, int | None] = {}
        """For each paused partition, the offset that must be sealed, or None if it only waits for room."""
        self._stored_offsets: dict[PartitionId, int] = {}

    def run(self, topics: list[str]) -> None:
        """Blocks until the queue is stopped or the sandbox ends."""
        work_queue = self._work_queue
        subscribe(self._consumer, self._gate, topics, on_assign=self._on_assign, on_revoke=self._on_revoke)
        stored_at = swept_at = polled_at = time.monotonic()
        while not (work_queue.is_stopping or self._gate.has_ended):
            has_room = work_queue.wait_for_room(_TICK)
            now = time.monotonic()
            if now - stored_at >= _TICK:
                self._store_offsets(work_queue.offsets())
                self._resume(has_room)
                stored_at = now
            if now - swept_at >= _SWEEP_INTERVAL and self._options.needs_database:
                work_queue.add_if_lane_idle(_NO_PARTITION, "sweep", Task("sweep"))
                swept_at = now
            if has_room or now - polled_at >= _SWEEP_INTERVAL:
                polled_at = now
                message = self._consumer.poll(_TICK)
                if message is None:
                    continue
                error = message.error()
                if error is None:
                    self._dispatch(Event.of(message), has_room)
                else:
                    raise_or_log(error)

    def close(self) -> None:
        """Stops the workers, waits for running handlers, and stores the final offsets."""
        self._work_queue.is_stopping = True
        self._store_offsets(self._work_queue.revoke(self._work_queue.assigned_at))

    def _dispatch(self, event: Event, has_room: bool) -> None:
        partition_id = (event.topic, event.partition)
        key = read(event.headers).get(ROUTING_KEY)
        decision = (
            self._gate.decide_patiently(*partition_id, event.offset, key) if has_room else Decision.WAIT
        )
        lane = None if event.key is None else (event.topic, event.key)
        if decision is Decision.WAIT:
            self._consumer.pause([TopicPartition(*partition_id)])
            rewind_to(self._consumer, partition_id, event.offset)
            self._paused[partition_id] = event.offset if has_room else None
        elif decision is Decision.PROCESS:
            self._work_queue.add(partition_id, lane, event, Task("handle", event))
        elif self._options.guard and event.header("sequence") is not None:
            self._work_queue.add(partition_id, lane, event, Task("pass", event))
        else:
            self._work_queue.skip(partition_id, event.offset)

    def _resume(self, has_room: bool) -> None:
        for partition_id, offset in list(self._paused.items()):
            self._work_queue.interrupted_at = time.monotonic()
            if has_room and (offset is None or self._gate.is_sealed(*partition_id, offset)):
                self._consumer.resume([TopicPartition(*partition_id)])
                del self._paused[partition_id]

    def _store_offsets(self, offsets: dict[PartitionId, int]) -> None:
        for partition_id, offset in offsets.items() - self._stored_offsets.items():
            # This fails if the partition was lost. Its new owner then receives the records again.
            with suppress(KafkaException):
                self._consumer.store_offsets(offsets=[TopicPartition(*partition_id, offset)])
        self._stored_offsets = offsets

    def _on_assign(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        new = {(each.topic, each.partition): time.monotonic() for each in partitions}
        self._work_queue.assigned_at = self._work_queue.assigned_at | new

    def _on_revoke(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        revoked = {(each.topic, each.partition) for each in partitions}
        self._work_queue.assigned_at = {
            partition_id: assigned_at
            for partition_id, assigned_at in self._work_queue.assigned_at.items()
            if partition_id not in revoked
        }
        self._store_offsets(self._work_queue.revoke(revoked))
        self._stored_offsets = {}
