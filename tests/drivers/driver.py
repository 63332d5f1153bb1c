"""The driver for the Python kit. README.md describes its arguments and variables."""

import json
import os
import sys
import time

from confluent_kafka import Consumer
from outfall_kit import GatedConsumer, StampingProducer, emit, routing_key

brokers, group, topic, output = sys.argv[1:]
config = {
    "bootstrap.servers": brokers,
    "group.id": group,
    "auto.offset.reset": "earliest",
    "session.timeout.ms": 6000,
    "heartbeat.interval.ms": 500,
    "topic.metadata.refresh.interval.ms": 1000,
    "fetch.queue.backoff.ms": 10,
}
if "DRIVER_SPANS" in os.environ:
    import spans

    spans.install(os.environ["DRIVER_SPANS"])
if "DRIVER_BANK" in os.environ:
    import bank

    sys.exit(bank.main(config, topic, output))
wanted = int(os.environ.get("DRIVER_COUNT", 0))
count = 0
started_at = 0.0
forward = os.environ.get("DRIVER_FORWARD")
database = os.environ.get("DRIVER_DATABASE")
producer = StampingProducer({"bootstrap.servers": brokers}) if forward else None


def parse(message):
    global count, started_at
    count += bool(dict(message.headers())["id"] and json.loads(message.value()))
    if count == wanted // 5:
        started_at = time.perf_counter()
    elif count == wanted:
        print(time.perf_counter() - started_at, flush=True)
        os._exit(0)


def handle(message):
    if os.environ.get("DRIVER_FAIL_AT") == str(message.offset()):
        raise ArithmeticError(os.environ.pop("DRIVER_FAIL_AT"))
    if database:
        import psycopg

        with psycopg.connect(database) as connection:
            emit(connection, "invoice", "i", "Made", {})
    with open(output, "a") as file:
        file.write(f"{message.partition()} {message.offset()} {routing_key() or '-'}\n")
    if producer is not None:
        producer.produce(forward, b"{}")
        producer.flush()


if os.environ.get("DRIVER_GATE") == "none":
    # This is the at-least-once loop from confluent-kafka's own guide.
    plain = Consumer(config | {"enable.auto.offset.store": False})
    plain.subscribe([topic])
    while True:
        if (message := plain.poll(1)) is not None and message.error() is None:
            parse(message)
            plain.store_offsets(message)

with GatedConsumer(config, [topic]) as consumer:
    while not consumer.gate.has_ended:
        try:
            consumer.run(parse if wanted else handle)
        except ArithmeticError:
            print("failed once", file=sys.stderr)
