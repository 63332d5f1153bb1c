"""The driver for the Python kit's processors and its `Inbox`. README.md describes DRIVER_BANK."""

import asyncio
import json
import os
import time
from contextlib import nullcontext, suppress

from libraries import LIBRARIES, AsyncPsycopg
from outfall_kit import AsyncProcessor, Event, GatedConsumer, Inbox, Options, Processor, emit, routing_key


def main(config, topic, output):
    setup = json.loads(os.environ["DRIVER_BANK"])
    config |= {"auto.commit.interval.ms": 100} | setup["config"]
    options = Options(**setup["options"] | {"backoff": 0.01, "gap_timeout": setup["gap_seconds"]})
    library = LIBRARIES[setup.get("library", "psycopg")]
    # Unless the test names a library, the cases with replays cover the inbox on an async connection.
    if setup["is_alone"] and options.replays and "library" not in setup:
        library = AsyncPsycopg

    if not setup["database"]:
        lines = LineWriter(setup, output)
        if library.is_async:
            asyncio.run(AsyncProcessor(config, [topic], options).run(lines.handle_async))
        else:
            Processor(config, [topic], options).run(lines.handle)
        return
    bank = Bank(setup, library(setup["database"]))
    if setup["is_alone"]:
        run_alone(bank, config, topic, options.replays)
    elif library.is_async:
        asyncio.run(AsyncProcessor(config, [topic], options).run_in(bank.library.connect, bank.book_async))
    else:
        Processor(config, [topic], options).run_in(bank.library.connect, bank.book)


def run_alone(bank, config, topic, replays):
    def accept(message):
        with bank.library.transaction() as connection:
            if inbox.accept(connection, message):
                bank.book(Event.of(message), connection)

    async def accept_async(message):
        async with bank.library.transaction() as connection:
            if await inbox.accept_async(connection, message):
                await bank.book_async(Event.of(message), connection)

    # All records share one event loop, because SQLAlchemy's pooled connections belong to it.
    loop = asyncio.new_event_loop()
    with GatedConsumer(config, [topic]) as consumer:
        inbox = Inbox(consumer.gate.baseline_group, consumer.gate.sandbox, replays=replays)
        if bank.library.is_async:
            consumer.run(lambda message: loop.run_until_complete(accept_async(message)))
        else:
            consumer.run(accept)


class Bank:
    """The handlers for a driver that has a database."""

    def __init__(self, setup, library):
        self.setup = setup
        self.library = library

    def book(self, event, connection):
        with self._errors_to_ignore(event):
            for _ in self._statements(event, connection):
                pass

    async def book_async(self, event, connection):
        with self._errors_to_ignore(event):
            for statement in self._statements(event, connection):
                await statement

    def _errors_to_ignore(self, event):
        return suppress(Exception) if event.value == b"swallow" else nullcontext()

    def _statements(self, event, connection):
        """Runs the event's statements one at a time, and yields each result for an async handler to await."""
        execute = self.library.execute
        if event.value == b"swallow":
            yield execute(connection, "SELECT 1 / 0")
            return
        key, value = (None if part is None else part.decode() for part in (event.key, event.value))
        arguments = self.setup["name"], key, event.header("id"), value, routing_key()
        yield execute(connection, "SELECT book({0}, {1}, {2}, {3}, {4})", *arguments)
        if self.setup.get("emits") and self.setup["is_alone"]:
            yield emit(connection, "invoice", key, "Booked", {})
        elif self.setup.get("emits"):
            yield execute(connection, "SELECT outfall.emit('invoice', {0}, 'Booked', '{{}}')", key)


class LineWriter:
    """The handlers for a driver that has no database."""

    def __init__(self, setup, output):
        self.setup = setup
        self.file = os.open(output, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def handle(self, event):
        for seconds in self._pauses(event):
            time.sleep(seconds)
        self._append(event)

    async def handle_async(self, event):
        for seconds in self._pauses(event):
            await asyncio.sleep(seconds)
        self._append(event)

    def _pauses(self, event):
        yield self.setup["nap_ms"] / 1000
        while event.value == b"block" and not os.path.exists(self.setup["unblock"]):
            yield 0.01

    def _append(self, event):
        if event.value == b"fail":
            raise ArithmeticError
        os.write(self.file, f"{event.partition} {event.offset} {event.key.decode()}\n".encode())
