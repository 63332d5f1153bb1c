"""The options of a processor, and their validation."""

from dataclasses import dataclass
from typing import Literal

from ..settings import SetupError


@dataclass(frozen=True, kw_only=True)
class Options:
    """The features and limits of a processor. Times are in seconds. An invalid value raises SetupError."""

    inbox: bool = False
    """Drops an event whose `id` header was already processed."""
    replays: bool = False
    """Lets each replay from `outfall replay` through the inbox once. Needs `inbox`."""
    guard: bool = False
    """Processes each entity's events in the order of their `sequence` header."""
    first: int | None = 1
    """The first sequence number of an entity. With None, the guard starts at the first number that arrives,
    as it always does in a sandbox.
    """
    on_gap: Literal["wait", "skip", "fail"] = "wait"
    """After `gap_timeout`, `wait` logs one warning, `skip` continues without the event, and `fail` stops."""
    gap_timeout: float = 60.0
    """How long the guard waits for a missing sequence number before `on_gap` applies."""
    workers: int = 1
    """How many events are processed in parallel. Each worker is a thread or an asyncio task, and uses its own
    database connection.
    """
    attempts: int = 5
    """How many times the handler is tried for one event."""
    backoff: float = 0.1
    """The pause after an event's first failure. It doubles after each further one, up to `max_backoff`."""
    max_backoff: float = 10.0
    dead_letter_topic: str | None = None
    """The topic for events that fail on their last attempt, which must exist. With None, such a failure stops
    the processor.
    """
    max_in_flight: int = 1000
    """Reading pauses while this many records are read but not finished."""
    max_in_flight_bytes: int = 64 << 20
    """Reading pauses while the unfinished records have this many bytes."""
    max_parked: int = 100_000
    """The processor stops if it would park more events than this."""

    def __post_init__(self) -> None:
        for name in ("workers", "attempts", "max_in_flight", "max_in_flight_bytes", "max_parked"):
            if getattr(self, name) < 1:
                raise SetupError(f"{name} must be at least 1.")
        for name in ("first", "gap_timeout", "backoff", "max_backoff"):
            if not 0 <= (getattr(self, name) or 0) <= 1e9:
                raise SetupError(f"{name} must be between 0 and 1,000,000,000.")
        if self.on_gap not in ("wait", "skip", "fail"):
            raise SetupError('on_gap must be "wait", "skip" or "fail".')
        if self.replays and not self.inbox:
            raise SetupError("the replays option needs the inbox. Enable the inbox too.")

    @property
    def needs_database(self) -> bool:
        return self.inbox or self.guard or self.dead_letter_topic is not None

    def pause_after(self, failures: int) -> float:
        """Returns the pause before the next attempt at an event that has failed `failures` times."""
        return min(self.backoff * (1 << min(failures - 1, 30)), self.max_backoff)
