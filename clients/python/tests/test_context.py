"""Tests what the kit does with payloads, events and traces when no OpenTelemetry SDK is installed."""

import asyncio
import subprocess
import sys
from datetime import date
from decimal import Decimal
from uuid import UUID

import pytest
from outfall_kit import EncodedJson, Event, Gate, Settings, SetupError, emit, routing_key, set_baggage, stamp
from outfall_kit.payload import encode
from outfall_kit.testing import make_event, run_handler, run_handler_async

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def test_the_kit_imports_no_database_library():
    program = (
        "import sys, outfall_kit.testing; assert not {'psycopg', 'sqlalchemy', 'asyncpg'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


@pytest.mark.parametrize(
    ("payload", "text"),
    [
        (None, None),
        ({"amount": Decimal("12345678901234567890.10")}, '{"amount":12345678901234567890.10}'),
        ({1: (True, None, 0.5, 'é"')}, '{"1":[true,null,0.5,"é\\""]}'),
        ([UUID(int=1), date(2026, 1, 2)], '["00000000-0000-0000-0000-000000000001","2026-01-02"]'),
        (EncodedJson(b'{"a": 1.10}'), '{"a": 1.10}'),
        ({"inner": EncodedJson("[1]")}, '{"inner":[1]}'),
        ("paid", '"paid"'),
    ],
)
def test_a_payload_is_encoded_exactly_and_once(payload, text):
    assert encode(payload) == text


@pytest.mark.parametrize(
    ("payload", "words"),
    [
        ('{"secret": 1}', "encoded twice"),
        (b"secret", "pass EncodedJson"),
        ({"secret": Decimal("NaN")}, "no NaN"),
        ([float("inf")], "no NaN"),
        (["secret\0"], "NUL"),
        ({("secret",): 1}, "cannot be a name"),
        (EncodedJson("{secret"), "not valid JSON"),
        (EncodedJson("[NaN]"), "not valid JSON"),
    ],
)
def test_a_payload_that_is_not_json_is_refused_without_being_quoted(payload, words):
    with pytest.raises((TypeError, ValueError), match=words) as refused:
        encode(payload)
    assert "secret" not in str(refused.value)


def test_emit_refuses_what_is_not_a_connection():
    with pytest.raises(SetupError, match="a str cannot run SQL"):
        emit("postgres://", "account", "ana", "Paid", {})


def test_set_baggage_accepts_any_object_that_executes_statements():
    class Recorder(list):
        def execute(self, sql, parameters):
            self.append(parameters)

    recorder = Recorder()
    run_handler(lambda _: set_baggage(recorder), make_event(routing_key="k7", traceparent=TRACEPARENT))
    assert recorder == [("routing-key=k7", TRACEPARENT, "")]


def test_an_event_has_an_id_a_type_and_a_sequence_unless_they_are_malformed():
    event = make_event("ana", {"cents": 5}, id="e1", type="Paid", sequence=3)
    assert (event.key, event.value) == (b"ana", b'{"cents":5}')
    assert (event.id, event.type, event.sequence) == ("e1", "Paid", 3)
    malformed = Event("t", 0, 0, 0, None, None, [("id", b"\xff"), ("type", b""), ("sequence", b"-1")])
    assert (malformed.id, malformed.type, malformed.sequence) == (None, None, None)


def test_a_handler_runs_with_its_routing_key_and_leaves_none_behind():
    async def handler(_):
        return routing_key()

    event = make_event(routing_key="k7")
    assert run_handler(lambda _: routing_key(), event) == "k7"
    assert asyncio.run(run_handler_async(handler, event)) == "k7"
    assert routing_key() is None


def test_a_trace_passes_through_unchanged_unless_the_record_has_its_own():
    event = make_event(traceparent=TRACEPARENT, headers={"tracestate": "a=1,b=2"})
    stamped = run_handler(lambda _: stamp({"tracestate": "stale=1"}), event)
    assert stamped == [("traceparent", TRACEPARENT.encode()), ("tracestate", b"a=1,b=2")]
    assert run_handler(lambda _: stamp({"traceparent": "own"}), event) == [("traceparent", b"own")]


@pytest.mark.parametrize("traceparent", [b"\xff", b"00-1-2-01", b"00-" + b"0" * 32 + b"-b7ad6b7169203331-01"])
def test_a_malformed_traceparent_is_ignored(traceparent):
    assert run_handler(lambda _: stamp(), make_event(headers={"traceparent": traceparent})) == []


def test_a_gate_without_a_route_map_does_not_announce_itself():
    assert Gate(Settings(), "billing").client_id("mine") == "mine"
