"""A tolerant reader: it decodes Avro events that have a contract, and reads only the field that it needs.

    python tolerant.py BROKERS GROUP TOPIC REGISTRY_URL

It needs confluent-kafka[avro]. In a contract, this consumer declares: reads = ["/serial"]
"""

import json
import sys

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext
from outfall_kit import Event, Processor

brokers, group, topic, url = sys.argv[1:]
# Avro skips the event's other fields. The deserializer fetches the writer's schema once for each schema id.
reader_schema = {"type": "record", "name": "bank.Withdrawn", "fields": [{"name": "serial", "type": "long"}]}
deserialize = AvroDeserializer(SchemaRegistryClient({"url": url}), json.dumps(reader_schema))


def show(event: Event) -> None:
    withdrawn = deserialize(event.value, SerializationContext(event.topic, MessageField.VALUE))
    if isinstance(withdrawn, dict):
        print("serial", withdrawn["serial"], flush=True)


config = {"bootstrap.servers": brokers, "group.id": group, "auto.offset.reset": "earliest"}
Processor(config, [topic]).run(show)
