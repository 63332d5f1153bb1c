"""The inbox for a consumer that has its own poll loop."""

import json
from collections.abc import Awaitable, Coroutine, Generator
from typing import Any, overload

from confluent_kafka import Message

from .context.headers import flatten
from .database.adapter import Adapter, AsyncExecutor, Executor
from .database.libraries import adapt
from .event import Event
from .settings import SetupError

_ACCEPT = "SELECT outfall.accept(%s::text::jsonb, %s::text, %s::integer, %s::bigint, %s::bytea[])"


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

    @overload
    def accept(  # type: ignore[overload-overlap]
        self, connection: AsyncExecutor, record: Message | Event
    ) -> Awaitable[bool]: ...
    @overload
    def accept(self, connection: Executor, record: Message | Event) -> bool: ...
    def accept(self, connection: object, record: Message | Event) -> object:
        """Stores the record's id, and returns True if the record is new or False if you must drop it.

        Do the record's work in the same transaction, so that the id and the work commit together. With an
        async connection, await the result.
        """
        adapter = adapt(connection)
        if adapter.is_async:
            return _PendingAnswer(self._accept(adapter, record))
        return adapter.run(self._accept(adapter, record))

    async def accept_async(self, connection: AsyncExecutor, record: Message | Event) -> bool:
        """Like `accept`, only for an async connection."""
        return await self.accept(connection, record)

    async def _accept(self, adapter: Adapter, record: Message | Event) -> bool:
        if await adapter.commits_each_statement():
            raise SetupError("the inbox would commit before the work is done. Open a transaction first.")
        event = record if isinstance(record, Event) else Event.of(record)
        origin = (event.topic, event.partition, event.offset)
        rows = await adapter.fetch(_ACCEPT, self._consumer, *origin, flatten(event.headers))
        return bool(rows[0][0])


class _PendingAnswer:
    """The answer of `accept` on an async connection.

    A plain coroutine is always true, so `if inbox.accept(...)` without `await` would let every duplicate
    through.
    """

    def __init__(self, answer: Coroutine[Any, Any, bool]) -> None:
        self._answer = answer

    def __await__(self) -> Generator[Any, None, bool]:
        return self._answer.__await__()

    def __bool__(self) -> bool:
        self._answer.close()
        raise TypeError("the connection is async, so the inbox has not answered yet. Await `accept`.")
