"""Answers "is this record mine?" from cached snapshots.

No call to Gate.decide waits for the network. A thread fetches a snapshot whenever a tagged record lies beyond
the cached seal, and a failed fetch changes nothing.
"""

import enum
import logging
import sys
import threading
import time
from collections.abc import Container
from contextlib import suppress

from .client import Client, Unanswered
from .settings import Settings, SetupError
from .snapshot import BASELINE, EMPTY, Snapshot

# How often a sandbox asks whether it has been released.
_CHECK_INTERVAL = 0.5
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
# A healthy route map answers well within this, which is cheaper than pausing a partition.
_PATIENCE = 0.1

_log = logging.getLogger("outfall_kit")


class Decision(enum.Enum):
    PROCESS = enum.auto()
    SKIP = enum.auto()
    """It is another version's. Commit it."""
    WAIT = enum.auto()
    """Neither handle nor commit it, nor any later record of its partition. Ask again."""


_PROCESS, _SKIP = Decision.PROCESS, Decision.SKIP


class Gate:
    baseline_group: str
    group: str
    """The consumer group that this version must use."""
    sandbox: str | None
    """The sandbox's id, or None for the baseline."""
    has_ended: bool
    """Whether this is a sandbox that has been released and drained. It must leave its group."""

    def __init__(self, settings: Settings, group: str) -> None:
        """`group` is the baseline's. A sandbox blocks until the route map has confirmed it."""
        self.baseline_group = group
        self.group, self.sandbox, self.has_ended = group, None, False
        self._snapshots: dict[str, Snapshot] = {}
        self._wanted: set[str] = set()
        self._changed = threading.Condition()
        self._is_slow = self._is_closed = False
        self._is_on = settings.routes_url is not None
        if settings.routes_url is not None:
            client = Client(settings, settings.routes_url, group)
            if settings.sandbox:
                found = client.resolve(settings.sandbox, settings.start_timeout)
                if found.group == group:
                    raise SetupError("group.id is the sandbox's own group. Set it to the baseline's.")
                self.group, self.sandbox = found.group, found.id
                if settings.service not in (None, group):
                    _log.warning(
                        "the service %r is not the group %r. Unless the baseline has the same "
                        "OUTFALL_SERVICE, it handles this sandbox's records too.",
                        settings.service,
                        group,
                    )
            threading.Thread(target=self._follow, args=(client,), name="outfall-gate", daemon=True).start()
        elif settings.sandbox:
            raise SetupError(
                "a sandbox is named, but OUTFALL_ROUTES_URL is not set. Set it, or unset OUTFALL_SANDBOX."
            )
        self._me = self.sandbox or BASELINE

    def decide(self, topic: str, partition: int, offset: int, key: str | None) -> Decision:
        owner = self._snapshots.get(topic, EMPTY).owner(partition, offset, key) if self._is_on else BASELINE
        if owner is None:
            self.watch(topic)
            return Decision.WAIT
        return _PROCESS if owner == self._me else _SKIP

    def decide_patiently(self, topic: str, partition: int, offset: int, key: str | None) -> Decision:
        """As `decide`, with one `settle` before it answers WAIT."""
        decision = self.decide(topic, partition, offset, key)
        if decision is not Decision.WAIT:
            return decision
        self.settle(topic, partition, offset)
        return self.decide(topic, partition, offset, key)

    def free_range(self, topic: str, partition: int) -> tuple[int, Container[str | None]]:
        """Below this offset a record is the baseline's, unless its key is among these."""
        if not self._is_on:
            return sys.maxsize, ()
        snapshot = self._snapshots.get(topic, EMPTY)
        return snapshot.sealed.get(partition, 0), snapshot.claims

    def is_sealed(self, topic: str, partition: int, offset: int) -> bool:
        """Whether any record at this offset can be decided. If not, a snapshot is asked for."""
        return self.decide(topic, partition, offset, "") is not Decision.WAIT

    def settle(self, topic: str, partition: int, offset: int) -> None:
        """Waits a moment for the offset to be sealed, unless the route map has lately been slow or down."""

        def is_over() -> bool:
            return self._is_slow or offset < self._snapshots.get(topic, EMPTY).sealed.get(partition, 0)

        with self._changed:
            if not self._changed.wait_for(is_over, _PATIENCE):
                self._is_slow = True

    def watch(self, topic: str) -> None:
        """Has a snapshot of the topic fetched, which also tells the route map that the service reads it."""
        with self._changed:
            self._wanted.add(topic)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _follow(self, client: Client) -> None:
        pause, checked_at = 0.0, time.monotonic()
        while not self._is_closed:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted or self._is_closed, _CHECK_INTERVAL)
                wanted, self._wanted = self._wanted, set()
            if self.sandbox and time.monotonic() - checked_at >= _CHECK_INTERVAL:
                with suppress(Unanswered):
                    self.has_ended |= client.sandbox(self.sandbox).has_ended
                checked_at = time.monotonic()
            failures = [why for topic in wanted if (why := self._refresh(client, topic))]
            if failures and not pause:
                _log.warning("tagged records wait, since the route map gave no snapshot: %s", failures[0])
            elif pause and not failures:
                _log.info("the route map answers again")
            pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE) if failures else 0.0
            time.sleep(pause)

    def _refresh(self, client: Client, topic: str) -> str | None:
        """Returns why it failed."""
        began, why = time.monotonic(), None
        try:
            new = client.snapshot(topic)
            kept = {name: old for name, old in self._snapshots.items() if old.store == new.store}
            self._snapshots = kept | {topic: new}
        except Unanswered as error:
            why = str(error)
        with self._changed:
            self._is_slow = why is not None or time.monotonic() - began > _PATIENCE
            if why is not None:
                self._wanted.add(topic)
            self._changed.notify_all()
        return why
