"""Decodes envelopes with confluent-kafka's deserializer, and prints each one's new row as JSON.

Usage: read_avro.py REGISTRY FILE [READER_SCHEMA_ID]

FILE has one record's value on each line, in hex. Bytes are printed in hex, a decimal or a number that is not
finite as text, and a date or a time as its number of days or milliseconds.
"""

import json
import math
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

MILLISECOND = timedelta(milliseconds=1)


def plain(value):
    match value:
        case dict():
            return {name: plain(member) for name, member in value.items()}
        case list():
            return [plain(item) for item in value]
        case bytes():
            return value.hex()
        case Decimal():
            return format(value, "f")
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case datetime():
            return (value - datetime(1970, 1, 1, tzinfo=UTC)) // MILLISECOND
        case date():
            return (value - date(1970, 1, 1)).days
        case time():
            return (datetime.combine(date.min, value) - datetime.min) // MILLISECOND
    return value


url, file, *reader_id = sys.argv[1:]
registry = SchemaRegistryClient({"url": url})
read = AvroDeserializer(registry, registry.get_schema(int(reader_id[0])).schema_str if reader_id else None)
for line in Path(file).read_text().split():
    envelope = read(bytes.fromhex(line), SerializationContext("any", MessageField.VALUE))
    print(json.dumps(plain(envelope["after"])))
