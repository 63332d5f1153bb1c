"""Calls the SQL functions of `sql/008_inbox.sql`.

Those functions make every decision of the inbox and the sequence guard, so that the kits cannot
disagree.
"""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ..context.headers import flatten
from ..database.adapter import Adapter
from ..event import Event
from .options import Options
from .window import PartitionId

_ADMIT = (
    "SELECT * FROM outfall.admit(%s::text::jsonb, %s::text, %s::text, %s::integer, %s::bigint, %s::bigint, "
    "%s::bytea, %s::bytea, %s::bytea[])"
)
_TAKE = (
    'SELECT number, topic, partition, "offset", timestamp_ms, key, value, headers '
    "FROM outfall.take(%s::bigint)"
)
_COUNT_PARKED = (
    "SELECT count(*), (extract(epoch FROM statement_timestamp()) * 1000000)::bigint FROM outfall.parked "
    "WHERE service = %s::text AND sandbox = %s::text AND state <> 'discarded'"
)


class Admission(NamedTuple):
    """What `outfall.admit` decided. The SQL function's comment explains each verdict."""

    verdict: Literal["handle", "ready", "aside", "done"]
    entity: int | None
    """The id of the entity's row in `outfall.entities`, if it has one."""
    parked_number: int | None
    """The number of the record's row in `outfall.parked`, if it was parked."""


class ParkedEvent(NamedTuple):
    parked_number: int
    event: Event


class DueEntity(NamedTuple):
    """An entity that a sweep found. Either it has a parked event that can run, or its gap has timed out."""

    entity: int
    topic: str
    partition: int
    name: bytes
    """The entity's Kafka key, or the digest of a long key."""
    gap_message: str | None
    """Describes the gap that timed out. None means that the entity is ready to run."""


class ParkedCount(NamedTuple):
    events: int
    as_of_us: int
    """The database's time of the count, in microseconds since the Unix epoch."""


class InboxStore:
    """The processor's SQL calls. A method that calls an SQL function has that function's name."""

    def __init__(self, service: str, sandbox: str | None, options: Options) -> None:
        self._service = service
        self._sandbox = sandbox or ""
        self._consumer = json.dumps(
            {
                "service": service,
                "sandbox": self._sandbox,
                "inbox": options.inbox,
                "replays": options.replays,
                "guard": options.guard,
                "first": options.first,
                "on_gap": options.on_gap,
                "gap_timeout_ms": int(options.gap_timeout * 1000),
                "max_parked": options.max_parked,
            }
        )

    async def admit(self, adapter: Adapter, intent: str, event: Event) -> Admission:
        """Passes a record from Kafka through the inbox and the guard. `intent` is handle, pass or park."""
        origin = (event.topic, event.partition, event.offset, event.timestamp_ms)
        content = (event.key, event.value, flatten(event.headers))
        rows = await adapter.fetch(_ADMIT, self._consumer, intent, *origin, *content)
        return Admission(*rows[0])

    async def take(self, adapter: Adapter, entity: int | None) -> ParkedEvent | None:
        """Takes the entity's next parked event, if one can run."""
        rows = await adapter.fetch(_TAKE, entity)
        if not rows:
            return None
        parked_number, topic, partition, offset, timestamp_ms, key, value, flat_headers = rows[0]
        flat_headers = [_to_bytes(part) for part in flat_headers]
        names = (name.decode(errors="replace") for name in flat_headers[::2])
        headers = list(zip(names, flat_headers[1::2], strict=True))
        event = Event(topic, partition, offset, timestamp_ms, _to_bytes(key), _to_bytes(value), headers)
        return ParkedEvent(parked_number, event)

    async def bury(self, adapter: Adapter, entity: int | None, parked_number: int | None, cause: str) -> bool:
        """Marks a parked event as a dead letter. Returns False if another instance has dealt with it."""
        sql = "SELECT outfall.bury(%s::bigint, %s::bigint, %s::text)"
        rows = await adapter.fetch(sql, entity, parked_number, cause)
        return bool(rows[0][0])

    async def sweep(
        self, adapter: Adapter, assigned: Sequence[PartitionId], settled: Sequence[PartitionId]
    ) -> list[DueEntity]:
        """Finds the entities of the `assigned` partitions that need attention.

        A gap can time out only in a `settled` partition, which is one that was read without interruption for
        the whole gap timeout.
        """
        sql = "SELECT * FROM outfall.sweep(%s::text::jsonb, %s::text[], %s::text[])"
        rows = await adapter.fetch(
            sql, self._consumer, _format_partitions(assigned), _format_partitions(settled)
        )
        return [
            DueEntity(entity, topic, partition, _to_bytes(name), gap_message)
            for entity, topic, partition, name, gap_message in rows
        ]

    async def count_parked(self, adapter: Adapter) -> ParkedCount:
        rows = await adapter.fetch(_COUNT_PARKED, self._service, self._sandbox)
        return ParkedCount(*rows[0])


def _format_partitions(partition_ids: Sequence[PartitionId]) -> list[str]:
    return [f"{topic}/{partition}" for topic, partition in partition_ids]


def _to_bytes(value: Any) -> Any:
    """Converts the memoryview that psycopg2, which SQLAlchemy may use, returns for a bytea."""
    return bytes(value) if isinstance(value, memoryview) else value
