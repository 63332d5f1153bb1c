"""The records in flight: which may run, and how far each partition may be committed. It does no I/O.

Only the first job of a lane can be taken, and it stays first until it is finished, so an entity's jobs run in
order and one at a time. A partition's offset is that of its oldest unfinished job. The jobs of a revoked
partition are dropped without being finished, so its offset never passes them.
"""

import heapq
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Place = tuple[str, int]
_Task = TypeVar("_Task")


@dataclass(slots=True)
class _Partition:
    unfinished: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """Offsets, by the job's number."""
    end: int | None = None
    running: int = 0
    is_revoked: bool = False


@dataclass(frozen=True, slots=True)
class Job(Generic[_Task]):
    number: int
    partition: _Partition
    lane: Hashable
    size: int
    task: _Task


class Window(Generic[_Task]):
    def __init__(self, max_jobs: int, max_bytes: int) -> None:
        self._max_jobs, self._max_bytes = max_jobs, max_bytes
        self._jobs = self._bytes = self._count = 0
        self._partitions: dict[Place, _Partition] = {}
        self._lanes: dict[Hashable, deque[Job[_Task]]] = {}
        self._ready: list[tuple[int, Job[_Task]]] = []
        self._delayed: list[tuple[float, int, Job[_Task]]] = []

    @property
    def has_room(self) -> bool:
        return self._jobs < self._max_jobs and self._bytes < self._max_bytes

    @property
    def wakes_at(self) -> float | None:
        return self._delayed[0][0] if self._delayed else None

    def has_lane(self, lane: Hashable) -> bool:
        return lane in self._lanes

    def add(self, place: Place, offset: int | None, lane: Hashable | None, size: int, task: _Task) -> None:
        """A job without an offset holds no commit back. One without a lane has no order."""
        self._count += 1
        self._jobs += 1
        self._bytes += size
        job = Job(self._count, self._partition(place), self._count if lane is None else lane, size, task)
        if offset is not None:
            job.partition.unfinished[job.number], job.partition.end = offset, offset + 1
        if job.lane in self._lanes:
            self._lanes[job.lane].append(job)
        else:
            self._lanes[job.lane] = deque([job])
            heapq.heappush(self._ready, (job.number, job))

    def skip(self, place: Place, offset: int) -> None:
        self._partition(place).end = offset + 1

    def take(self, now: float) -> Job[_Task] | None:
        """The oldest job that may run. Give it back with `finish` or `delay`."""
        while self._delayed and self._delayed[0][0] <= now:
            heapq.heappush(self._ready, heapq.heappop(self._delayed)[1:])
        while self._ready:
            job = heapq.heappop(self._ready)[1]
            if not job.partition.is_revoked:
                job.partition.running += 1
                return job
            self._leave(job)
        return None

    def finish(self, job: Job[_Task]) -> None:
        job.partition.running -= 1
        job.partition.unfinished.pop(job.number, None)
        self._leave(job)

    def delay(self, job: Job[_Task], until: float) -> None:
        job.partition.running -= 1
        heapq.heappush(self._delayed, (0.0 if job.partition.is_revoked else until, job.number, job))

    def revoke(self, places: Iterable[Place]) -> None:
        """No job of theirs starts from now on."""
        for place in places:
            self._partition(place).is_revoked = True
        self._delayed = [(0.0 if job.partition.is_revoked else at, n, job) for at, n, job in self._delayed]
        heapq.heapify(self._delayed)

    @property
    def is_revoked_job_running(self) -> bool:
        return any(partition.is_revoked and partition.running for partition in self._partitions.values())

    def forget_revoked(self) -> None:
        self._partitions = {place: kept for place, kept in self._partitions.items() if not kept.is_revoked}

    def offsets(self) -> dict[Place, int]:
        """What may be committed."""
        return {
            place: next(iter(partition.unfinished.values()), partition.end)
            for place, partition in self._partitions.items()
            if partition.end is not None
        }

    def _partition(self, place: Place) -> _Partition:
        return self._partitions.get(place) or self._partitions.setdefault(place, _Partition())

    def _leave(self, job: Job[_Task]) -> None:
        self._jobs -= 1
        self._bytes -= job.size
        lane = self._lanes[job.lane]
        lane.popleft()
        if lane:
            heapq.heappush(self._ready, (lane[0].number, lane[0]))
        else:
            del self._lanes[job.lane]
