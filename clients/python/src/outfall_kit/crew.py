"""The window, as the thread that polls and the workers share it."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Literal

from .event import Event
from .window import Place, Window

# How long a rebalance or a stop waits for the handlers that are running.
_GRACE = 30.0


@dataclass(slots=True)
class Task:
    """It goes from `handle` or `pass` to `take` once its entity has parked events that may run."""

    kind: Literal["handle", "pass", "take", "sweep"]
    event: Event | None = None
    """Under `take`, the last one taken, and `number` is its number."""
    entity: int | None = None
    number: int | None = None
    failures: int = 0
    outages: int = 0
    cause: str = ""


class Crew:
    def __init__(self, window: Window[Task]) -> None:
        self._window, lock = window, threading.Lock()
        self._has_work, self._has_finished = threading.Condition(lock), threading.Condition(lock)
        self.assigned_at: dict[Place, float] = {}
        self.disturbed_at = 0.0
        """When reading was last held up, so that what is missing may only be late."""
        self.is_stopping = False
        self.failure: BaseException | None = None

    def add(self, place: Place, lane: Hashable | None, event: Event, task: Task) -> None:
        size = len(event.key or b"") + len(event.value or b"")
        size += sum(len(name) + len(value or b"") for name, value in event.headers)
        with self._has_work:
            self._window.add(place, event.offset, lane, size, task)
            self._has_work.notify()

    def add_chore(self, place: Place, lane: Hashable, task: Task) -> None:
        """Unless the lane is busy."""
        with self._has_work:
            if not self._window.has_lane(lane):
                self._window.add(place, None, lane, 0, task)
                self._has_work.notify()

    def skip(self, place: Place, offset: int) -> None:
        with self._has_work:
            self._window.skip(place, offset)

    def wait_for_room(self, timeout: float) -> bool:
        with self._has_finished:
            return self._has_finished.wait_for(lambda: self._window.has_room, timeout)

    def offsets(self) -> dict[Place, int]:
        with self._has_finished:
            return self._window.offsets()

    def revoke(self, places: Iterable[Place]) -> dict[Place, int]:
        """Waits for their running jobs, and returns the offsets as they then are."""
        with self._has_finished:
            self._window.revoke(places)
            self._has_work.notify_all()
            self._has_finished.wait_for(lambda: not self._window.is_revoked_job_running, _GRACE)
            offsets = self._window.offsets()
            self._window.forget_revoked()
            return offsets

    def work(self, step: Callable[[Task], float | None]) -> None:
        """Until the crew stops. `step` returns the pause before the task's next step, or None at its end."""
        while not self.is_stopping:
            with self._has_work:
                job = self._window.take(now := time.monotonic())
                if job is None:
                    self._has_work.wait(min((self._window.wakes_at or now + 0.2) - now, 0.2))
                    continue
            try:
                pause = step(job.task)
            except BaseException as failure:
                self.failure, self.is_stopping, pause = self.failure or failure, True, _GRACE
            with self._has_finished:
                if pause is None:
                    self._window.finish(job)
                else:
                    self._window.delay(job, time.monotonic() + pause)
                    self._has_work.notify()
                self._has_finished.notify()
