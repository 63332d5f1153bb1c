"""Follows a topic with confluent-kafka's deserializers, and prints each value as JSON.

Usage: read.py BROKERS REGISTRY TOPIC SCHEMA

The extension of SCHEMA chooses the format. A .proto file is compiled with protoc.
"""

import importlib
import json
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext
from grpc_tools import protoc

brokers, url, topic, schema = sys.argv[1:]
registry, path = SchemaRegistryClient({"url": url}), Path(schema)


def protobuf():
    sys.path.append(folder := tempfile.mkdtemp(dir=Path.cwd()))
    includes = [f"-I{path.parent}", f"-I{files('grpc_tools') / '_proto'}"]
    assert protoc.main(["", *includes, f"--python_out={folder}", *map(str, path.parent.glob("*.proto"))]) == 0
    # The deserializer gets no registry client, because it cannot read a schema that was registered with
    # Apicurio as text.
    read = ProtobufDeserializer(importlib.import_module(f"{path.stem}_pb2").Withdrawn)

    def plain(value, context):
        it = read(value, context)
        same = {"serial": it.serial, "rates": list(it.rates), "tags": dict(it.tags), "proof": it.proof}
        at = it.at.ToDatetime().isoformat(" ") + "+00:00"
        return same | {"sum": {"amount": it.sum.amount}, "at": at, "way": it.Way.Name(it.way)}

    return plain


read = {
    ".avsc": lambda: AvroDeserializer(registry),
    ".json": lambda: JSONDeserializer(None, schema_registry_client=registry),
    ".proto": protobuf,
}[path.suffix]()
consumer = Consumer({"bootstrap.servers": brokers, "group.id": "peer", "enable.auto.commit": False})
consumer.assign([TopicPartition(topic, 0, 0)])
while True:
    if (message := consumer.poll(1)) is not None and message.error() is None:
        value = read(message.value(), SerializationContext(topic, MessageField.VALUE))
        print(
            json.dumps(value, default=lambda it: it.hex() if isinstance(it, bytes) else str(it)), flush=True
        )
