"""Shares the window between the dispatcher's thread and the workers, and tells them all when to stop."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Literal

from ..event import Event
from .window import PartitionId, Window

# How long a rebalance or a stop waits for the handlers that are running.
_HANDLER_GRACE_PERIOD = 30.0
# How often an idle worker checks whether it must stop.
_MAX_IDLE_WAIT = 0.2


@dataclass(slots=True)
class Task:
    """What a worker does in its next transaction.

    - `handle`: handle a record that this version owns.
    - `pass`: tell the guard the sequence number of a record that another version owns.
    - `take`: handle the next parked event of `entity`.
    - `sweep`: look for entities that are ready to run, and for gaps that have timed out.

    A `handle` or `pass` task becomes a `take` task if its entity then has parked events that can run.
    """

    kind: Literal["handle", "pass", "take", "sweep"]
    event: Event | None = None
    """The record from Kafka. In a `take` task, the parked event that was taken last."""
    entity: int | None = None
    """The id of the entity's row in `outfall.entities`."""
    parked_number: int | None = None
    """The number in `outfall.parked` of the event that was taken last."""
    failures: int = 0
    """How many times the handler has failed on this event."""
    outages: int = 0
    """How many times the step has failed outside the handler. These failures use up no attempts."""
    cause: str = ""
    """The text of the handler's last error."""


class WorkQueue:
    def __init__(self, window: Window[Task]) -> None:
        self._window = window
        lock = threading.Lock()
        self._has_work = threading.Condition(lock)
        self._has_finished = threading.Condition(lock)
        self.assigned_at: dict[PartitionId, float] = {}
        """When each partition was assigned. Workers read this without the lock, so never mutate it."""
        self.interrupted_at = 0.0
        """When reading was last interrupted. Gaps are timed from then, because an event may only be late."""
        self.is_stopping = False
        self.failure: BaseException | None = None
        """The first failure that stopped the processor."""

    def add(self, partition_id: PartitionId, lane: Hashable | None, event: Event, task: Task) -> None:
        """Queues a record from Kafka in its entity's lane."""
        size = len(event.key or b"") + len(event.value or b"")
        size += sum(len(name) + len(value or b"") for name, value in event.headers)
        with self._has_work:
            self._window.add(partition_id, event.offset, lane, size, task)
            self._has_work.notify()

    def add_if_lane_idle(self, partition_id: PartitionId, lane: Hashable, task: Task) -> None:
        """Queues a task that has no Kafka record, unless its lane already has a job."""
        with self._has_work:
            if not self._window.has_lane(lane):
                self._window.add(partition_id, None, lane, 0, task)
                self._has_work.notify()

    def skip(self, partition_id: PartitionId, offset: int) -> None:
        with self._has_work:
            self._window.skip(partition_id, offset)

    def wait_for_room(self, timeout: float) -> bool:
        """Blocks until the window has room. Returns False if it is still full after `timeout`."""
        with self._has_finished:
            return self._has_finished.wait_for(lambda: self._window.has_room, timeout)

    def offsets(self) -> dict[PartitionId, int]:
        with self._has_finished:
            return self._window.offsets()

    def revoke(self, partition_ids: Iterable[PartitionId]) -> dict[PartitionId, int]:
        """Drops the partitions' queued jobs, and waits for their running jobs to return.

        Returns the offsets that may then be committed.
        """
        with self._has_finished:
            self._window.revoke(partition_ids)
            self._has_work.notify_all()
            self._has_finished.wait_for(
                lambda: not self._window.is_revoked_job_running, _HANDLER_GRACE_PERIOD
            )
            offsets = self._window.offsets()
            self._window.forget_revoked()
            return offsets

    def work(self, step: Callable[[Task], float | None]) -> None:
        """Runs tasks on the calling thread until the queue is stopped.

        `step` returns the seconds until the task's next step, or None if the task is finished. If it raises,
        the processor stops.
        """
        while not self.is_stopping:
            with self._has_work:
                now = time.monotonic()
                job = self._window.take(now)
                if job is None:
                    due_at = self._window.next_due_at
                    self._has_work.wait(min(due_at - now, _MAX_IDLE_WAIT) if due_at else _MAX_IDLE_WAIT)
                    continue
            try:
                pause = step(job.task)
            except BaseException as failure:
                self.failure = self.failure or failure
                self.is_stopping = True
                # The task stays unfinished, so that its offset is not committed.
                pause = _HANDLER_GRACE_PERIOD
            with self._has_finished:
                if pause is None:
                    self._window.finish(job)
                else:
                    self._window.delay(job, time.monotonic() + pause)
                    self._has_work.notify()
                self._has_finished.notify()
