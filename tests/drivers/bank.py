"""The driver for the Python kit's `Processor` and `Inbox`. README.md describes DRIVER_BANK."""

import asyncio
import json
import os
import time
from contextlib import suppress

import psycopg
from outfall_kit import Event, GatedConsumer, Inbox, Options, Processor, routing_key


def main(config, topic, output):
    bank = json.loads(os.environ["DRIVER_BANK"])
    config |= {"auto.commit.interval.ms": 100} | bank["config"]
    options = bank["options"] | {"backoff": 0.01, "gap_timeout": bank["gap_seconds"]}

    def book(event, connection):
        if event.value == b"swallow":
            with suppress(psycopg.Error):
                connection.execute("SELECT 1 / 0")
            return
        key, value = (text and text.decode() for text in (event.key, event.value))
        arguments = bank["name"], key, event.header("id"), value, routing_key()
        connection.execute("SELECT book(%s, %s, %s, %s, %s)", arguments)

    def append_line(event):
        time.sleep(bank["nap_ms"] / 1000)
        while event.value == b"block" and not os.path.exists(bank["unblock"]):
            time.sleep(0.01)
        if event.value == b"fail":
            raise ArithmeticError
        os.write(file, f"{event.partition} {event.offset} {event.key.decode()}\n".encode())

    def accept(message):
        with own_connection.transaction():
            if inbox.accept(own_connection, message):
                book(Event.of(message), own_connection)

    async def accept_async(event):
        async with await psycopg.AsyncConnection.connect(bank["database"]) as connection:
            if await inbox.accept_async(connection, event):
                arguments = bank["name"], event.key.decode(), event.header("id")
                await connection.execute("SELECT book(%s, %s, %s, '{}', NULL)", arguments)

    if bank["is_alone"] and options.get("replays"):
        inbox = Inbox(config["group.id"], replays=True)
        with GatedConsumer(config, [topic]) as consumer:
            consumer.run(lambda message: asyncio.run(accept_async(Event.of(message))))
    elif bank["is_alone"]:
        with GatedConsumer(config, [topic]) as consumer, psycopg.connect(bank["database"]) as own_connection:
            inbox = Inbox(consumer.gate.baseline_group, consumer.gate.sandbox)
            consumer.run(accept)
    elif bank["database"]:
        Processor(config, [topic], Options(**options)).run_in(lambda: psycopg.connect(bank["database"]), book)
    else:
        file = os.open(output, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        Processor(config, [topic], Options(**options)).run(append_line)
