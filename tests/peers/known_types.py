"""Prints samples of the Protobuf types that registries know, from Google's and Confluent's own Python packages.

Each line has a file, a type in it, a value as JSON, and the hex digits of a message with that value as its field 1.
There is a sample for each field of each message, and for each symbol of each enum.
"""

import importlib
import json
import pkgutil

import google.type
from confluent_kafka.schema_registry.confluent import meta_pb2
from confluent_kafka.schema_registry.confluent.type import decimal_pb2, variant_pb2
from google.protobuf import json_format, message_factory


def fill(message, field):
    """Gives the field a value. A negative number tells the integer types apart."""
    nested = field.message_type
    if nested and nested.GetOptions().map_entry:
        getattr(message, field.name)["k"] = "v"
    elif nested:
        child = getattr(message, field.name).add() if field.is_repeated else getattr(message, field.name)
        for inner in nested.fields[:1] if nested.file.package == "google.protobuf" else nested.fields:
            fill(child, inner)
    elif field.is_repeated:
        getattr(message, field.name).append("text")
    else:
        values = {
            field.TYPE_STRING: "text",
            field.TYPE_BYTES: b"\xff",
            field.TYPE_UINT32: 2**32 - 1,
            field.TYPE_INT64: -(2**33),
            field.TYPE_INT32: -3,
        }
        setattr(message, field.name, values.get(field.type, 1.5))


def show(kind, value, encoded):
    print(json.dumps({"file": kind.file.name, "type": kind.full_name, "value": value, "hex": encoded.hex()}))


names = [module.name for module in pkgutil.iter_modules(google.type.__path__)]
# Confluent's registry does not know this one.
names.remove("localized_text_pb2")
modules = [importlib.import_module(f"google.type.{name}") for name in names]
for module in [meta_pb2, decimal_pb2, variant_pb2, *modules]:
    for kind in module.DESCRIPTOR.message_types_by_name.values():
        for field in kind.fields:
            message = message_factory.GetMessageClass(kind)()
            fill(message, field)
            body = message.SerializeToString()
            show(kind, json_format.MessageToDict(message), bytes([0x0A, len(body)]) + body)
    for kind in module.DESCRIPTOR.enum_types_by_name.values():
        for symbol in kind.values:
            show(kind, symbol.name, bytes([0x08, symbol.number]) if symbol.number else b"")
