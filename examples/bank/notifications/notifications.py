"""Writes a message to the customer for each change of a balance."""

import json
import os
import signal
from typing import Any

import psycopg
from outfall_kit import Event, Options, Processor


def notify(event: Event, connection: psycopg.Connection[Any]) -> None:
    account = (event.key or b"").decode()
    balance = json.loads(event.value or b"")["balance"]
    connection.execute(
        "INSERT INTO notifications (account, message, version) VALUES (%s, %s, %s)",
        (account, f"Your balance is {balance} cents.", os.environ["VERSION"]),
    )


def main() -> None:
    prefix = os.environ["BANK_PREFIX"]
    config = {
        "bootstrap.servers": os.environ["KAFKA_BROKERS"],
        "group.id": f"{prefix}-notifications",
        "auto.offset.reset": "earliest",
    }
    processor = Processor(config, [f"{prefix}.balance"], Options(inbox=True, guard=True))
    signal.signal(signal.SIGTERM, lambda *_: processor.stop())
    processor.run_in(lambda: psycopg.connect(os.environ["DATABASE_URL"]), notify)


if __name__ == "__main__":
    main()
