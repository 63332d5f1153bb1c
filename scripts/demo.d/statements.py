"""The demo's consumer, which both the baseline and the sandbox run.

It prints the events of the account that its first argument names.
"""

import os
import sys

from confluent_kafka import Message
from outfall_kit import GatedConsumer, routing_key

config = {"bootstrap.servers": os.environ["KAFKA_BROKERS"], "auto.offset.reset": "earliest"}
with GatedConsumer(config, ["outbox.event.account"]) as consumer:

    def show(message: Message) -> None:
        if message.key() == sys.argv[1].encode():
            version = "sandbox" if consumer.gate.sandbox else "baseline"
            number = int(dict(message.headers())["sequence"])
            print(f"The {version} took event {number}, with the key {routing_key()}", flush=True)

    consumer.run(show)
