"""Reads Avro events that are under a contract, and only the one field that it needs.

    python tolerant.py BROKERS GROUP TOPIC REGISTRY_URL

It needs confluent-kafka[avro]. Its declaration is: reads = ["/serial"]
"""

import json
import sys

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext
from outfall_kit import Event, Processor

brokers, group, topic, url = sys.argv[1:]
# Avro skips whatever else the event has. The writer's schema is fetched once for each id.
wanted = {"type": "record", "name": "bank.Withdrawn", "fields": [{"name": "serial", "type": "long"}]}
read = AvroDeserializer(SchemaRegistryClient({"url": url}), json.dumps(wanted))


def show(event: Event) -> None:
    withdrawn = read(event.value, SerializationContext(event.topic, MessageField.VALUE))
    if isinstance(withdrawn, dict):
        print("serial", withdrawn["serial"], flush=True)


Processor({"bootstrap.servers": brokers, "group.id": group, "auto.offset.reset": "earliest"}, [topic]).run(
    show
)
