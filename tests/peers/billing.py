"""A consumer that is built with one version of a schema. It prints each record's key and the amount that it finds.

Usage: billing.py BROKERS REGISTRY TOPIC SCHEMA STATEMENT

The script follows the topic from its start. STATEMENT is Python that sets `amount` from `event`. The extension of
SCHEMA chooses the format. An Avro SCHEMA is the reader's schema, and a .proto file is compiled with protoc. A JSON
event is validated against the schema that it was written with.
"""

import importlib
import sys
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext
from grpc_tools import protoc

brokers, url, topic, schema, statement = sys.argv[1:]
registry = SchemaRegistryClient({"url": url})
path = Path(schema)


def protobuf():
    sys.path.append(str(Path.cwd()))
    assert protoc.main(["", f"-I{path.parent}", f"--python_out={Path.cwd()}", str(path)]) == 0
    return ProtobufDeserializer(importlib.import_module(f"{path.stem}_pb2").MoneyWithdrawn)


read = {
    ".avsc": lambda: AvroDeserializer(registry, path.read_text()),
    ".json": lambda: JSONDeserializer(None, schema_registry_client=registry),
    ".proto": protobuf,
}[path.suffix]()
config = {"bootstrap.servers": brokers, "group.id": "peer", "enable.auto.commit": False}
consumer = Consumer(config | {"auto.offset.reset": "earliest"})
partitions = consumer.list_topics(topic).topics[topic].partitions
consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in partitions])
while True:
    if (message := consumer.poll(1)) is not None and message.error() is None:
        scope = {"event": read(message.value(), SerializationContext(topic, MessageField.VALUE))}
        exec(statement, scope)
        print(message.key().decode(), scope["amount"], flush=True)
