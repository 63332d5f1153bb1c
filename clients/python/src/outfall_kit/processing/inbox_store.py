"""Calls the SQL functions of `sql/008_inbox.sql`.

Those functions make every decision of the inbox and the sequence guard, so that the three kits cannot
disagree.
"""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from confluent_kafka import Message

from ..event import Event
from ..settings import SetupError
from .options import Options
from .window import PartitionId

if TYPE_CHECKING:
    from psycopg import AsyncConnection, Connection

_ACCEPT = "SELECT outfall.accept(%s::jsonb, %s::text, %s::integer, %s::bigint, %s::bytea[])"
_ADMIT = (
    "SELECT * FROM outfall.admit(%s::jsonb, %s::text, %s::text, %s::integer, %s::bigint, %s::bigint, "
    "%s::bytea, %s::bytea, %s::bytea[])"
)
_TAKE = (
    'SELECT number, topic, partition, "offset", timestamp_ms, key, value, headers '
    "FROM outfall.take(%s::bigint)"
)


class Inbox:
    """Drops duplicate events, for a consumer that has its own poll loop and transactions.

    It stores the id of each event in the table `outfall.inbox` of the consumer's database.
    """

    def __init__(self, service: str, sandbox: str | None = None, *, replays: bool = False) -> None:
        """`service` is the baseline's consumer group, and `sandbox` is a sandbox's id or None for the
        baseline.

        With a gate, call `Inbox(gate.baseline_group, gate.sandbox)`. Replays from `outfall replay` are
        dropped, unless `replays` is set, which accepts each of them once.
        """
        self._consumer = json.dumps({"service": service, "sandbox": sandbox or "", "replays": replays})

    def accept(self, connection: "Connection[Any]", record: Message | Event) -> bool:
        """Stores the record's id, and returns True if the record is new or False if you must drop it.

        Do the record's work in the same transaction, so that the id and the work commit together.
        """
        return bool(_query(connection, _ACCEPT, *self._arguments(connection, record))[0][0])

    async def accept_async(self, connection: "AsyncConnection[Any]", record: Message | Event) -> bool:
        """Like `accept`, for an async connection."""
        from psycopg.rows import tuple_row

        async with connection.cursor(row_factory=tuple_row) as cursor:
            await cursor.execute(_ACCEPT, self._arguments(connection, record))
            return bool((await cursor.fetchall())[0][0])

    def _arguments(self, connection: Any, record: Message | Event) -> tuple[object, ...]:
        if connection.autocommit and connection.info.transaction_status.name == "IDLE":
            raise SetupError("the inbox would commit before the work is done. Open a transaction first.")
        event = record if isinstance(record, Event) else Event.of(record)
        return self._consumer, event.topic, event.partition, event.offset, _flatten_headers(event)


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


class InboxStore:
    """The processor's SQL calls. Each method has the name of the function that it calls."""

    def __init__(self, service: str, sandbox: str | None, options: Options) -> None:
        self._consumer = json.dumps(
            {
                "service": service,
                "sandbox": sandbox or "",
                "inbox": options.inbox,
                "replays": options.replays,
                "guard": options.guard,
                "first": options.first,
                "on_gap": options.on_gap,
                "gap_timeout_ms": int(options.gap_timeout * 1000),
                "max_parked": options.max_parked,
            }
        )

    def admit(self, connection: "Connection[Any]", intent: str, event: Event) -> Admission:
        """Passes a record from Kafka through the inbox and the guard. `intent` is handle, pass or park."""
        origin = (event.topic, event.partition, event.offset, event.timestamp_ms)
        content = (event.key, event.value, _flatten_headers(event))
        rows = _query(connection, _ADMIT, self._consumer, intent, *origin, *content)
        return Admission(*rows[0])

    def take(self, connection: "Connection[Any]", entity: int | None) -> ParkedEvent | None:
        """Takes the entity's next parked event, if one can run."""
        rows = _query(connection, _TAKE, entity)
        if not rows:
            return None
        parked_number, topic, partition, offset, timestamp_ms, key, value, flat_headers = rows[0]
        names = (name.decode(errors="replace") for name in flat_headers[::2])
        headers = list(zip(names, flat_headers[1::2], strict=True))
        return ParkedEvent(parked_number, Event(topic, partition, offset, timestamp_ms, key, value, headers))

    def bury(
        self, connection: "Connection[Any]", entity: int | None, parked_number: int | None, cause: str
    ) -> bool:
        """Marks a parked event as a dead letter. Returns False if another instance has dealt with it."""
        sql = "SELECT outfall.bury(%s::bigint, %s::bigint, %s::text)"
        return bool(_query(connection, sql, entity, parked_number, cause)[0][0])

    def sweep(
        self, connection: "Connection[Any]", assigned: Sequence[PartitionId], settled: Sequence[PartitionId]
    ) -> list[DueEntity]:
        """Finds the entities of the `assigned` partitions that need attention.

        A gap can time out only in a `settled` partition, which is one that was read without interruption for
        the whole gap timeout.
        """
        sql = "SELECT * FROM outfall.sweep(%s::jsonb, %s::text[], %s::text[])"
        rows = _query(
            connection, sql, self._consumer, _format_partitions(assigned), _format_partitions(settled)
        )
        return [DueEntity(*row) for row in rows]


def _format_partitions(partition_ids: Sequence[PartitionId]) -> list[str]:
    return [f"{topic}/{partition}" for topic, partition in partition_ids]


def _query(connection: "Connection[Any]", sql: str, *arguments: object) -> list[tuple[Any, ...]]:
    """Returns the rows as tuples, whichever row factory the application's connection has."""
    from psycopg.rows import tuple_row

    with connection.cursor(row_factory=tuple_row) as cursor:
        return cursor.execute(sql, arguments).fetchall()


def _flatten_headers(event: Event) -> list[bytes | None]:
    """Returns the headers as `[name, value, name, value, ...]`, which is the form that the SQL functions
    take.
    """
    return [part for name, value in event.headers for part in (name.encode(), value)]
