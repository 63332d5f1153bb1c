"""Generates random histories of an Avro schema, and checks each with Apache Avro's compatibility checker.

Usage: changes.py SEED COUNT

Each line of output is one history as JSON. `schemas` has its three versions, oldest first. `verdicts`
says, for each compatibility level, whether the newest version is compatible with the earlier ones.
"""

import copy
import itertools
import json
import random
import sys

from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType
from avro.schema import parse

dice, names = random.Random(int(sys.argv[1])), (f"n{number}" for number in itertools.count())
# Each primitive type, with a default value that is valid for it.
PRIMITIVES = {
    "null": None,
    "boolean": True,
    "int": 1,
    "long": 1,
    "float": 1,
    "double": 1,
    "bytes": "",
    "string": "",
}


def kind_of(schema):
    return "union" if isinstance(schema, list) else schema if isinstance(schema, str) else schema["type"]


def new_type(depth, in_union=False):
    kind = dice.choice(
        [*PRIMITIVES, "enum", "fixed", *(["record", "array", "map", "union", "union"] * depth)]
    )
    if kind == "union":
        branches = [new_type(depth - 1, True) for _ in range(3)] + dice.choice([[], ["Root"]])
        return "null" if in_union else list({kind_of(branch): branch for branch in branches}.values())
    make = {
        "enum": lambda: {"name": next(names), "symbols": ["A", "B"]},
        "fixed": lambda: {"name": next(names), "size": 2},
        "record": lambda: {"name": next(names), "fields": [new_field(depth - 1) for _ in range(2)]},
        "array": lambda: {"items": new_type(depth - 1)},
        "map": lambda: {"values": new_type(depth - 1)},
    }
    return {"type": kind} | make[kind]() if kind in make else kind


def new_field(depth):
    # `has_default` is not part of Avro. `text_of` replaces it with a default that fits the final type.
    return {"name": next(names), "type": new_type(depth), "has_default": dice.random() < 0.6}


def default_of(schema):
    return {
        "union": lambda: default_of(schema[0]),
        "enum": lambda: schema["symbols"][0],
        "fixed": lambda: "x" * schema["size"],
        "record": lambda: {field["name"]: default_of(field["type"]) for field in schema["fields"]},
        "array": list,
        "map": dict,
    }.get(kind_of(schema), lambda: PRIMITIVES[schema])()


def objects(schema):
    """Yields every JSON object in the schema: each field, and each type other than a primitive or union."""
    if isinstance(schema, dict):
        yield schema
        schema = [schema.get(key) for key in ("type", "fields", "items", "values")]
    for part in schema if isinstance(schema, list) else []:
        yield from objects(part)


def change(schema):
    """Makes one random change to a random part of the schema, in place."""
    it, way = dice.choice(list(objects(schema))), dice.randrange(5)
    if way == 0 and it.get("name", "Root") != "Root":
        it["aliases"] = dice.choice([[], [it["name"]]])
        it["name"] = next(names)
    elif "has_default" in it and way == 1:
        it["has_default"] = not it["has_default"]
    elif "has_default" in it and isinstance(it["type"], list):
        it["type"] = dice.choice(
            [it["type"][:-1] or "null", it["type"][0], it["type"][:1] + it["type"][:0:-1]]
        )
    elif "has_default" in it:
        wider = [it["type"], "null"] if it["type"] != "null" else "int"
        it["type"] = dice.choice(
            [wider, dice.choice(list(PRIMITIVES)), dice.choice(["long", "double", "bytes"])]
        )
    elif it["type"] == "record":
        it["fields"] = dice.choice([it["fields"][1:], it["fields"][::-1], [*it["fields"], new_field(1)]])
    elif it["type"] == "enum":
        it["symbols"] = ["A", *dice.sample(["B", "C"], dice.randrange(3))]
        it.update({"default": "A"} if way > 2 else {})
    elif it["type"] == "fixed":
        it["size"] += 1
    else:
        it["items" if it["type"] == "array" else "values"] = dice.choice(list(PRIMITIVES))


def text_of(schema):
    schema = copy.deepcopy(schema)
    for it in list(objects(schema)):
        if it.pop("has_default", False):
            it["default"] = default_of(it["type"])
    return json.dumps(schema)


def reads(reader, writer):
    """Whether a consumer with the schema `reader` can read data that was written with `writer`."""
    verdict = ReaderWriterCompatibilityChecker().get_compatibility(parse(reader), parse(writer))
    return verdict.compatibility is SchemaCompatibilityType.compatible


for _ in range(int(sys.argv[2])):
    schema, texts = {"type": "record", "name": "Root", "fields": [new_field(2) for _ in range(2)]}, []
    for _ in range(3):
        texts.append(text_of(schema))
        change(schema)
    *olds, new = texts
    verdicts = {"NONE": True}
    for suffix, some in (("", olds[-1:]), ("_TRANSITIVE", olds)):
        backward, forward = all(reads(new, old) for old in some), all(reads(old, new) for old in some)
        sides = {"BACKWARD": backward, "FORWARD": forward, "FULL": backward and forward}
        verdicts |= {name + suffix: verdict for name, verdict in sides.items()}
    print(json.dumps({"schemas": texts, "verdicts": verdicts}))
