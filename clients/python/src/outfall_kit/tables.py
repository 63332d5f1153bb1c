"""The calls to the functions of sql/008_inbox.sql, which make every decision."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from confluent_kafka import Message

from .event import Event
from .options import Options
from .settings import SetupError
from .window import Place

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
    """The inbox alone, for a consumer that has its own loop and its own transactions."""

    def __init__(self, service: str, sandbox: str | None = None, *, replays: bool = False) -> None:
        """A gate has both names: `Inbox(gate.baseline_group, gate.sandbox)`."""
        self._consumer = json.dumps({"service": service, "sandbox": sandbox or "", "replays": replays})

    def accept(self, connection: "Connection[Any]", record: Message | Event) -> bool:
        """Whether to do the record's work, which must be in the connection's current transaction."""
        return bool(_query(connection, _ACCEPT, *self._arguments(connection, record))[0][0])

    async def accept_async(self, connection: "AsyncConnection[Any]", record: Message | Event) -> bool:
        from psycopg.rows import tuple_row

        async with connection.cursor(row_factory=tuple_row) as cursor:
            await cursor.execute(_ACCEPT, self._arguments(connection, record))
            return bool((await cursor.fetchall())[0][0])

    def _arguments(self, connection: Any, record: Message | Event) -> tuple[object, ...]:
        if connection.autocommit and connection.info.transaction_status.name == "IDLE":
            raise SetupError("the inbox would commit before the work is done. Open a transaction first.")
        event = record if isinstance(record, Event) else Event.of(record)
        return self._consumer, event.topic, event.partition, event.offset, _flatten(event)


class Tables:
    def __init__(self, service: str, sandbox: str | None, options: Options) -> None:
        same = ("inbox", "replays", "guard", "first", "on_gap", "max_parked")
        self._consumer = json.dumps(
            {"service": service, "sandbox": sandbox or "", "gap_timeout_ms": int(options.gap_timeout * 1000)}
            | {name: getattr(options, name) for name in same}
        )

    def admit(self, connection: "Connection[Any]", intent: str, event: Event) -> tuple[str, int, int | None]:
        """The verdict, the entity, and the event's number if it has been parked."""
        where = event.topic, event.partition, event.offset, event.timestamp_ms
        what = event.key, event.value, _flatten(event)
        verdict, entity, number = _query(connection, _ADMIT, self._consumer, intent, *where, *what)[0]
        return verdict, entity, number

    def take(self, connection: "Connection[Any]", entity: int | None) -> tuple[int, Event] | None:
        for number, topic, partition, offset, at, key, value, flat in _query(connection, _TAKE, entity):
            names = (name.decode(errors="replace") for name in flat[::2])
            headers = list(zip(names, flat[1::2], strict=True))
            return number, Event(topic, partition, offset, at, key, value, headers)
        return None

    def bury(self, connection: "Connection[Any]", entity: int | None, number: int | None, cause: str) -> bool:
        sql = "SELECT outfall.bury(%s::bigint, %s::bigint, %s::text)"
        return bool(_query(connection, sql, entity, number, cause)[0][0])

    def sweep(
        self, connection: "Connection[Any]", places: Sequence[Place], settled: Sequence[Place]
    ) -> list[tuple[Any, ...]]:
        """Each is an entity, its topic, partition and name, and a complaint or None."""
        texts = ([f"{topic}/{partition}" for topic, partition in some] for some in (places, settled))
        sql = "SELECT * FROM outfall.sweep(%s::jsonb, %s::text[], %s::text[])"
        return _query(connection, sql, self._consumer, *texts)


def _query(connection: "Connection[Any]", sql: str, *arguments: object) -> list[tuple[Any, ...]]:
    """As tuples, whatever rows the application's connection makes."""
    from psycopg.rows import tuple_row

    with connection.cursor(row_factory=tuple_row) as cursor:
        return cursor.execute(sql, arguments).fetchall()


def _flatten(event: Event) -> list[bytes | None]:
    return [part for name, value in event.headers for part in (name.encode(), value)]
