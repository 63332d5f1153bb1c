"""Keeps each account's balance, by applying each event once and in order.

    python balances.py BROKERS GROUP TOPIC DATABASE_URL

First apply the output of `outfall sql` to the database, and create the table:

    CREATE TABLE balances (account text PRIMARY KEY, cents bigint)
"""

import json
import signal
import sys
from typing import Any

import psycopg
from outfall_kit import Event, Options, Processor


def book(event: Event, connection: psycopg.Connection[Any]) -> None:
    connection.execute(
        "INSERT INTO balances VALUES (%(account)s, %(cents)s)"
        " ON CONFLICT (account) DO UPDATE SET cents = balances.cents + %(cents)s",
        {"account": (event.key or b"").decode(), "cents": json.loads(event.value or b"")["cents"]},
    )


brokers, group, topic, url = sys.argv[1:]
config = {"bootstrap.servers": brokers, "group.id": group, "auto.offset.reset": "earliest"}
options = Options(inbox=True, guard=True, workers=8, dead_letter_topic="balances.dead-letters")
processor = Processor(config, [topic], options)
signal.signal(signal.SIGTERM, lambda *_: processor.stop())
processor.run_in(lambda: psycopg.connect(url), book)
