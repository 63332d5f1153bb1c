"""Shares the window between the dispatcher's thread and the workers, and tells them all when to stop."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Literal

from ..event import Event
from .window import Job, PartitionId, Window

# How long a rebalance or a stop waits for the handlers that are running.
HANDLER_GRACE_PERIOD = 30.0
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
    """The id of the entity's row in `outfall.entities`. After a step, None means that no step follows."""
    parked_number: int | None = None
    """The number in `outfall.parked` of the event that was taken last."""
    failures: int = 0
    """How many times the handler has failed on this event."""
    outages: int = 0
    """How many times the step has failed outside the handler. These failures use up no attempts."""
    cause: str = ""
    """The text of the handler's last error."""
    owes_report: bool = False
    """Whether a step has committed, but the sandbox's parked events have not been reported since."""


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
        self.on_work: Callable[[], None] = lambda: None
        """Called when a job may have become ready. It wakes a worker that cannot wait for a lock's
        condition.
        """

    def add(self, partition_id: PartitionId, lane: Hashable | None, event: Event, task: Task) -> None:
        """Queues a record from Kafka in its entity's lane."""
        size = len(event.key or b"") + len(event.value or b"")
        size += sum(len(name) + len(value or b"") for name, value in event.headers)
        with self._has_work:
            self._window.add(partition_id, event.offset, lane, size, task)
            self._wake_worker()

    def add_if_lane_idle(self, partition_id: PartitionId, lane: Hashable, task: Task) -> None:
        """Queues a task that has no Kafka record, unless its lane already has a job."""
        with self._has_work:
            if not self._window.has_lane(lane):
                self._window.add(partition_id, None, lane, 0, task)
                self._wake_worker()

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
            self.on_work()
            self._has_finished.wait_for(lambda: not self._window.is_revoked_job_running, HANDLER_GRACE_PERIOD)
            offsets = self._window.offsets()
            self._window.forget_revoked()
            return offsets

    def take(self) -> Job[Task] | None:
        """Takes a job that may run now, without waiting. Return it with `complete_step` or `abandon`."""
        with self._has_work:
            return self._window.take(time.monotonic())

    def take_or_wait(self) -> Job[Task] | None:
        """Like `take`, but if there is no job, blocks until there may be one before it returns None."""
        with self._has_work:
            job = self._window.take(time.monotonic())
            if job is None:
                self._has_work.wait(self._idle_seconds())
            return job

    def idle_seconds(self) -> float:
        """Returns how long a worker without a job may wait, unless it is woken."""
        with self._has_work:
            return self._idle_seconds()

    def complete_step(self, job: Job[Task], pause: float | None) -> None:
        """Schedules the job's next step in `pause` seconds. With None, the job is finished."""
        with self._has_finished:
            if pause is None:
                self._window.finish(job)
            else:
                self._window.delay(job, time.monotonic() + pause)
                self._wake_worker()
            self._has_finished.notify()

    def abandon(self, job: Job[Task], failure: BaseException | None) -> None:
        """Stops the processor. The job stays unfinished, so that its offset is not committed."""
        self.failure = self.failure or failure
        self.is_stopping = True
        self.complete_step(job, HANDLER_GRACE_PERIOD)

    def _idle_seconds(self) -> float:
        due_at = self._window.next_due_at
        return _MAX_IDLE_WAIT if due_at is None else min(due_at - time.monotonic(), _MAX_IDLE_WAIT)

    def _wake_worker(self) -> None:
        self._has_work.notify()
        self.on_work()
