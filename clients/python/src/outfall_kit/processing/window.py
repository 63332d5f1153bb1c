"""Tracks the records in flight: which may run next, and how far each partition may be committed.

Each entity has a queue of jobs, called its lane. Only the first job of a lane can be taken, and it stays
first until it is finished. An entity's jobs therefore run in order, one at a time.

A partition is committed up to its oldest unfinished job. The jobs of a revoked partition are dropped without
being finished, so the committed offset never passes them, and the partition's next owner receives them again.

This module does no I/O and reads no clock.
"""

import heapq
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

# A topic and a partition number.
PartitionId = tuple[str, int]
_Task = TypeVar("_Task")


@dataclass(slots=True)
class _PartitionState:
    unfinished: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """The offset of each unfinished job, by job number."""
    next_offset: int | None = None
    """The offset after the last record that was added or skipped."""
    running: int = 0
    is_revoked: bool = False


@dataclass(frozen=True, slots=True)
class Job(Generic[_Task]):
    number: int
    partition: _PartitionState
    lane: Hashable
    size: int
    task: _Task


class Window(Generic[_Task]):
    def __init__(self, max_jobs: int, max_bytes: int) -> None:
        self._max_jobs = max_jobs
        self._max_bytes = max_bytes
        self._jobs = 0
        self._bytes = 0
        # Jobs are numbered in order of arrival.
        self._last_number = 0
        self._partitions: dict[PartitionId, _PartitionState] = {}
        self._lanes: dict[Hashable, deque[Job[_Task]]] = {}
        # A heap of the jobs that may run now, by number.
        self._ready: list[tuple[int, Job[_Task]]] = []
        # A heap of the jobs that are pausing before a retry, by due time and number.
        self._delayed: list[tuple[float, int, Job[_Task]]] = []

    @property
    def has_room(self) -> bool:
        return self._jobs < self._max_jobs and self._bytes < self._max_bytes

    @property
    def next_due_at(self) -> float | None:
        return self._delayed[0][0] if self._delayed else None

    def has_lane(self, lane: Hashable) -> bool:
        return lane in self._lanes

    def add(
        self, partition_id: PartitionId, offset: int | None, lane: Hashable | None, size: int, task: _Task
    ) -> None:
        """Adds a job. A job without an offset does not delay any commit. A job without a lane runs in any
        order.
        """
        self._last_number += 1
        self._jobs += 1
        self._bytes += size
        if lane is None:
            lane = self._last_number
        job = Job(self._last_number, self._partition(partition_id), lane, size, task)
        if offset is not None:
            job.partition.unfinished[job.number] = offset
            job.partition.next_offset = offset + 1
        if job.lane in self._lanes:
            self._lanes[job.lane].append(job)
        else:
            self._lanes[job.lane] = deque([job])
            heapq.heappush(self._ready, (job.number, job))

    def skip(self, partition_id: PartitionId, offset: int) -> None:
        """Records an offset that needs no job, so that a commit can pass it."""
        self._partition(partition_id).next_offset = offset + 1

    def take(self, now: float) -> Job[_Task] | None:
        """Takes the oldest job that may run. Return it with `finish` or `delay`."""
        while self._delayed and self._delayed[0][0] <= now:
            _, number, job = heapq.heappop(self._delayed)
            heapq.heappush(self._ready, (number, job))
        while self._ready:
            job = heapq.heappop(self._ready)[1]
            if not job.partition.is_revoked:
                job.partition.running += 1
                return job
            self._remove(job)
        return None

    def finish(self, job: Job[_Task]) -> None:
        job.partition.running -= 1
        job.partition.unfinished.pop(job.number, None)
        self._remove(job)

    def delay(self, job: Job[_Task], until: float) -> None:
        """Returns a job that must run again at `until`. Its lane stays blocked until the job is finished."""
        job.partition.running -= 1
        heapq.heappush(self._delayed, (0.0 if job.partition.is_revoked else until, job.number, job))

    def revoke(self, partition_ids: Iterable[PartitionId]) -> None:
        """Prevents any further job of these partitions from starting."""
        for partition_id in partition_ids:
            self._partition(partition_id).is_revoked = True
        # Their delayed jobs become due, so that `take` drops them and frees their lanes without delay.
        self._delayed = [
            (0.0 if job.partition.is_revoked else due_at, number, job)
            for due_at, number, job in self._delayed
        ]
        heapq.heapify(self._delayed)

    @property
    def is_revoked_job_running(self) -> bool:
        return any(partition.is_revoked and partition.running for partition in self._partitions.values())

    def forget_revoked(self) -> None:
        self._partitions = {
            partition_id: state for partition_id, state in self._partitions.items() if not state.is_revoked
        }

    def offsets(self) -> dict[PartitionId, int]:
        """Returns the offset that may be committed for each partition."""
        return {
            partition_id: next(iter(partition.unfinished.values()), partition.next_offset)
            for partition_id, partition in self._partitions.items()
            if partition.next_offset is not None
        }

    def _partition(self, partition_id: PartitionId) -> _PartitionState:
        return self._partitions.get(partition_id) or self._partitions.setdefault(
            partition_id, _PartitionState()
        )

    def _remove(self, job: Job[_Task]) -> None:
        """Frees the job's room in the window, and makes the next job of its lane ready."""
        self._jobs -= 1
        self._bytes -= job.size
        lane = self._lanes[job.lane]
        lane.popleft()
        if lane:
            heapq.heappush(self._ready, (lane[0].number, lane[0]))
        else:
            del self._lanes[job.lane]
