"""The cases that every kit must pass."""

import json
from pathlib import Path

import pytest
from opentelemetry.context import attach, detach
from outfall_kit import baggage, headers, stamp
from outfall_kit.snapshot import EMPTY, Snapshot


def vectors(name):
    return json.loads((Path(__file__).parents[2] / "vectors" / f"{name}.json").read_bytes())


def each(name):
    return pytest.mark.parametrize("case", vectors(name)["cases"], ids=lambda case: case["name"])


def to_bytes(value):
    return (
        bytes.fromhex(value["hex"]) if isinstance(value, dict) else None if value is None else value.encode()
    )


@each("headers")
def test_headers_give_the_key_and_the_baggage(case):
    members = headers.read([(name, to_bytes(value)) for name, value in case["headers"]])
    assert members.get(headers.ROUTING_KEY) == case["key"]
    assert members == case.get("baggage", members)


@each("stamps")
def test_baggage_is_written_with_the_key_first(case):
    assert headers.write(case["baggage"]) == case["header"]


@each("decisions")
def test_each_boundary_has_one_owner(case):
    whole, topic = vectors("decisions")["snapshot"], case["topic"]
    snapshot = (
        Snapshot.parse(json.dumps(whole).encode(), "billing", topic) if topic in whole["sealed"] else EMPTY
    )
    assert snapshot.owner(case["partition"], int(case["offset"]), case["key"]) == case["owner"]


@each("replies")
def test_only_a_whole_snapshot_of_the_right_service_is_used(case):
    try:
        is_usable = Snapshot.parse(case["body"].encode(), "billing", "orders") is not None
    except ValueError:
        is_usable = False
    assert is_usable == case["is_usable"]


def test_a_record_is_stamped_unless_it_has_a_key_of_its_own():
    assert stamp({"baggage": "own=1"}) == [("baggage", b"own=1")]
    token = attach(baggage.context_of({"sd-routing-key": "k7"}))
    try:
        assert stamp({"baggage": "own=1"}) == [
            ("routing-key", b"k7"),
            ("baggage", b"routing-key=k7,own=1,sd-routing-key=k7"),
        ]
        assert stamp([("baggage", b"routing-key=mine")]) == [("baggage", b"routing-key=mine")]
    finally:
        detach(token)
