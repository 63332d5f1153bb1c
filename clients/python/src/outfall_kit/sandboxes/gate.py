"""The gate, which decides whether a record belongs to this version of a consumer.

Decisions use only cached snapshots. A background thread fetches a new snapshot when a record with a routing
key is at or above the cached seal. A failed fetch changes no cached snapshot.
"""

import enum
import logging
import sys
import threading
import time
from collections.abc import Container
from contextlib import suppress

from ..settings import Settings, SetupError
from .client import RouteMapClient, RouteMapError
from .snapshot import BASELINE, EMPTY, Snapshot

# How often a sandbox asks whether it has been released.
_CHECK_INTERVAL = 0.5
_MIN_BACKOFF = 0.05
_MAX_BACKOFF = 1.0
# How long a record waits for a snapshot before its partition is paused. A healthy route map answers well
# within this time, and waiting is cheaper than pausing.
_SNAPSHOT_WAIT = 0.1
# This is librdkafka's default.
_DEFAULT_CLIENT_ID = "rdkafka"

_log = logging.getLogger("outfall_kit")


class Decision(enum.Enum):
    """What this version of the consumer must do with a record."""

    PROCESS = enum.auto()
    """This version owns the record. Handle it."""
    SKIP = enum.auto()
    """Another version owns the record. Commit its offset without handling it."""
    WAIT = enum.auto()
    """The owner is not known yet. Do not handle or commit this record, or any later record of its partition.
    Ask again later.
    """


# A global is faster to look up than an enum member, and `decide` runs for many records.
_PROCESS = Decision.PROCESS
_SKIP = Decision.SKIP


class Gate:
    """Tells a poll loop which records belong to this version of the consumer.

    Create the consumer with `group` as its `group.id`, with `client_id()` as its `client.id`, and with
    `isolation.level=read_committed`. Call `decide` for each record, and leave the group once `has_ended` is
    true. `GatedConsumer` and the processors do all of this for you.
    """

    baseline_group: str
    """The baseline's consumer group, which is also the service name that the inbox uses."""
    group: str
    """The consumer group that this version must use."""
    sandbox: str | None
    """The sandbox's id, or None for the baseline."""
    has_ended: bool
    """Whether this is a sandbox that has been released and drained. Its consumer must then leave its group.
    """

    def __init__(self, settings: Settings, group: str) -> None:
        """Opens the gate for the version that `settings` names. `group` is the baseline's consumer group.

        In a sandbox, this blocks until the route map confirms the sandbox, for up to
        `settings.start_timeout`.
        """
        self.baseline_group = group
        self.group = group
        self.sandbox = None
        self.has_ended = False
        self._snapshots: dict[str, Snapshot] = {}
        self._topics_to_fetch: set[str] = set()
        self._changed = threading.Condition()
        # Whether the last fetch failed or took longer than _SNAPSHOT_WAIT.
        self._is_slow = False
        self._is_closed = False
        self._has_route_map = settings.routes_url is not None
        self._client: RouteMapClient | None = None
        if settings.routes_url is not None:
            client = self._client = RouteMapClient(settings, settings.routes_url, group)
            if settings.sandbox:
                found = client.resolve(settings.sandbox, group, settings.start_timeout)
                if found.group == group:
                    raise SetupError("group.id is the sandbox's own group. Set it to the baseline's group.")
                self.group = found.group
                self.sandbox = found.id
            threading.Thread(
                target=self._refresh_loop, args=(client,), name="outfall-gate", daemon=True
            ).start()
        elif settings.sandbox:
            raise SetupError(
                "a sandbox is named, but OUTFALL_ROUTES_URL is not set. Set it, or unset OUTFALL_SANDBOX."
            )
        self._own_name = self.sandbox or BASELINE

    def client_id(self, own: str | None = None) -> str:
        """Returns the `client.id` for the consumer. `own` is the one that you would use without a gate.

        With a route map, the id ends in `-outfall-gate[SERVICE]`. The route map refuses a claim while a
        member of the baseline's group lacks that mark, because such a member would handle the sandbox's
        records too.
        """
        own = own or _DEFAULT_CLIENT_ID
        if self._client is None:
            return own
        mark = f"-outfall-gate[{self._client.service}]"
        return own.removesuffix(mark) + mark

    def decide(self, topic: str, partition: int, offset: int, key: str | None) -> Decision:
        """Decides what to do with a record. `key` is its routing key, and not its Kafka key.

        This never waits for the network. If the cached snapshot does not reach the record, it requests a
        newer one and returns WAIT.
        """
        owner: str | None = BASELINE
        if self._has_route_map:
            owner = self._snapshots.get(topic, EMPTY).owner(partition, offset, key)
        if owner is None:
            self.watch(topic)
            return Decision.WAIT
        return _PROCESS if owner == self._own_name else _SKIP

    def decide_patiently(self, topic: str, partition: int, offset: int, key: str | None) -> Decision:
        """Like `decide`, but waits up to 100 ms for a newer snapshot before it returns WAIT."""
        decision = self.decide(topic, partition, offset, key)
        if decision is not Decision.WAIT:
            return decision
        self.settle(topic, partition, offset)
        return self.decide(topic, partition, offset, key)

    def free_range(self, topic: str, partition: int) -> tuple[int, Container[str | None]]:
        """Returns the partition's seal, and the routing keys that have claims.

        A record below the seal belongs to the baseline unless it has one of those keys. A loop can use this
        to avoid calling `decide` for most records.
        """
        if not self._has_route_map:
            return sys.maxsize, ()
        snapshot = self._snapshots.get(topic, EMPTY)
        return snapshot.sealed.get(partition, 0), snapshot.claims

    def is_sealed(self, topic: str, partition: int, offset: int) -> bool:
        """Whether the gate can decide on the record at this offset, whatever its routing key.

        If not, this requests a newer snapshot. Use it to find out when to resume a paused partition.
        """
        return self.decide(topic, partition, offset, "") is not Decision.WAIT

    def settle(self, topic: str, partition: int, offset: int) -> None:
        """Waits up to 100 ms for a requested snapshot to seal the offset.

        Returns at once if the route map was slow or down at the last request.
        """

        def may_stop_waiting() -> bool:
            return self._is_slow or offset < self._snapshots.get(topic, EMPTY).sealed.get(partition, 0)

        with self._changed:
            if not self._changed.wait_for(may_stop_waiting, _SNAPSHOT_WAIT):
                self._is_slow = True

    def watch(self, topic: str) -> None:
        """Requests a snapshot of the topic in the background.

        Call this when you subscribe, because the request also tells the route map that the service reads the
        topic.
        """
        with self._changed:
            self._topics_to_fetch.add(topic)
            self._changed.notify_all()

    def report_parked(self, count: int, as_of_us: int) -> None:
        """Tells the route map how many events this sandbox has parked. A baseline reports nothing.

        `as_of_us` is the database's time of the count, in microseconds since the Unix epoch. This blocks, and
        raises RouteMapError if the report did not arrive.
        """
        if self._client is not None and self.sandbox is not None:
            self._client.report_parked(self.sandbox, count, as_of_us)

    def close(self) -> None:
        """Ends the gate's background thread."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _refresh_loop(self, client: RouteMapClient) -> None:
        backoff = 0.0
        checked_at = time.monotonic()
        while not self._is_closed:
            with self._changed:
                self._changed.wait_for(lambda: self._topics_to_fetch or self._is_closed, _CHECK_INTERVAL)
                topics = self._topics_to_fetch
                self._topics_to_fetch = set()
            if self.sandbox and time.monotonic() - checked_at >= _CHECK_INTERVAL:
                with suppress(RouteMapError):
                    self.has_ended |= client.sandbox(self.sandbox).has_ended
                checked_at = time.monotonic()
            failures = [reason for topic in topics if (reason := self._refresh(client, topic))]
            if failures and not backoff:
                _log.warning(
                    "records with a routing key must wait, because the route map returned no snapshot: %s",
                    failures[0],
                )
            elif backoff and not failures:
                _log.info("the route map is available again")
            backoff = min(max(2 * backoff, _MIN_BACKOFF), _MAX_BACKOFF) if failures else 0.0
            time.sleep(backoff)

    def _refresh(self, client: RouteMapClient, topic: str) -> str | None:
        """Fetches one topic's snapshot. After a failure, requests the topic again and returns the reason."""
        started_at = time.monotonic()
        reason = None
        try:
            new = client.snapshot(topic)
            # A different `store` means that the service was reset, which invalidates the older snapshots.
            kept = {name: old for name, old in self._snapshots.items() if old.store == new.store}
            self._snapshots = kept | {topic: new}
        except RouteMapError as error:
            reason = str(error)
        with self._changed:
            self._is_slow = reason is not None or time.monotonic() - started_at > _SNAPSHOT_WAIT
            if reason is not None:
                self._topics_to_fetch.add(topic)
            self._changed.notify_all()
        return reason
