"""Which parts a processor has, and their limits."""

from dataclasses import dataclass
from typing import Literal

from .settings import SetupError


@dataclass(frozen=True, kw_only=True)
class Options:
    """Times are in seconds."""

    inbox: bool = False
    """Drops an event whose id has been handled."""
    replays: bool = False
    """Lets each deliberate replay through the inbox once."""
    guard: bool = False
    """Hands out each entity's events in the order of their `sequence` header."""
    first: int | None = 1
    """An entity's first number. None: whichever comes first, as always in a sandbox."""
    on_gap: Literal["wait", "skip", "fail"] = "wait"
    gap_timeout: float = 60.0
    workers: int = 1
    attempts: int = 5
    backoff: float = 0.1
    """The pause after the first failure. It doubles with each, up to `max_backoff`."""
    max_backoff: float = 10.0
    dead_letter_topic: str | None = None
    """None: the last failure stops the processor."""
    max_in_flight: int = 1000
    max_in_flight_bytes: int = 64 << 20
    max_parked: int = 100_000

    def __post_init__(self) -> None:
        for name in ("workers", "attempts", "max_in_flight", "max_in_flight_bytes", "max_parked"):
            if getattr(self, name) < 1:
                raise SetupError(f"{name} must be at least 1.")
        for name in ("first", "gap_timeout", "backoff", "max_backoff"):
            if not 0 <= (getattr(self, name) or 0) <= 1e9:
                raise SetupError(f"{name} must not be negative or endless.")
        if self.on_gap not in ("wait", "skip", "fail"):
            raise SetupError('on_gap must be "wait", "skip" or "fail".')
        if self.replays and not self.inbox:
            raise SetupError("replays are let through by the inbox. Switch that on too.")

    @property
    def needs_tables(self) -> bool:
        return self.inbox or self.guard or self.dead_letter_topic is not None

    def pause_after(self, failures: int) -> float:
        return min(self.backoff * (1 << min(failures - 1, 30)), self.max_backoff)
