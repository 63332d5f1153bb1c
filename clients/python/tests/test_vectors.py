"""Runs the shared cases in `clients/vectors/`, which every kit must pass, and checks the setup errors."""

import json
from pathlib import Path

import psycopg
import pytest
from opentelemetry.context import attach, detach
from outfall_kit import (
    Event,
    GatedConsumer,
    Options,
    Processor,
    Settings,
    SetupError,
    stamp,
)
from outfall_kit.context import baggage, headers
from outfall_kit.processing.dead_letters import dead_letter_headers, sanitize_cause
from outfall_kit.processing.window import Window
from outfall_kit.sandboxes.snapshot import EMPTY, Snapshot


def vectors(name):
    return json.loads((Path(__file__).parents[2] / "vectors" / f"{name}.json").read_bytes())


def for_each_case(name):
    return pytest.mark.parametrize("case", vectors(name)["cases"], ids=lambda case: case["name"])


def to_bytes(value: str | dict[str, str] | None) -> bytes | None:
    if value is None:
        return None
    if isinstance(value, dict):
        return bytes.fromhex(value["hex"])
    return value.encode()


@for_each_case("headers")
def test_headers_give_the_key_and_the_baggage(case):
    members = headers.read([(name, to_bytes(value)) for name, value in case["headers"]])
    assert members.get(headers.ROUTING_KEY) == case["key"]
    assert members == case.get("baggage", members)


@for_each_case("stamps")
def test_baggage_is_written_with_the_key_first(case):
    assert headers.write(case["baggage"]) == case["header"]


@for_each_case("decisions")
def test_each_boundary_has_one_owner(case):
    document = vectors("decisions")["snapshot"]
    topic = case["topic"]
    snapshot = (
        Snapshot.parse(json.dumps(document).encode(), "billing", topic)
        if topic in document["sealed"]
        else EMPTY
    )
    assert snapshot.owner(case["partition"], int(case["offset"]), case["key"]) == case["owner"]


@for_each_case("replies")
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


@for_each_case("window")
def test_the_window_keeps_order_and_commits_only_what_is_done(case):
    window = Window(4, 100)
    taken = {}
    for step in case["steps"]:
        match step:
            case ["add", name, partition, offset, lane, size]:
                window.add(("t", partition), offset, lane, size, name)
            case ["skip", partition, offset]:
                window.skip(("t", partition), offset)
            case ["take", now, name]:
                taken[name] = window.take(now)
                assert (taken[name] and taken[name].task) == name, step
            case ["finish", name]:
                window.finish(taken.pop(name))
            case ["delay", name, until]:
                window.delay(taken.pop(name), until)
            case ["revoke", partition]:
                window.revoke([("t", partition)])
            case ["forget"]:
                window.forget_revoked()
            case ["offsets", expected]:
                assert {
                    str(partition_id[1]): offset for partition_id, offset in window.offsets().items()
                } == expected
            case [kind, expected]:
                assert {"room": window.has_room, "running": window.is_revoked_job_running}[kind] == expected
            case _:
                pytest.fail(f"unknown step {step}")


@for_each_case("letters")
def test_a_dead_letter_has_its_headers_its_origin_and_the_error(case):
    given = [(name, to_bytes(value)) for name, value in case["headers"]]
    expected = [(name, to_bytes(value)) for name, value in case["expected"]]
    event = Event("orders", 2, 17, 1000, None, None, given)
    assert (
        dead_letter_headers(event, "billing", case["sandbox"], 5, sanitize_cause(case["error"])) == expected
    )
    assert sanitize_cause("é" * 5000) == "é" * 1000


def test_pauses_double_up_to_their_limit():
    for failures, pause in vectors("letters")["pauses"]:
        assert Options().pause_after(failures) == pytest.approx(pause / 1000)


async def async_handler(event):
    pass


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (lambda: Options(workers=0), "workers must be at least 1"),
        (lambda: Options(on_gap="drop"), "on_gap must be"),
        (lambda: Options(gap_timeout=float("nan")), "gap_timeout"),
        (lambda: Options(replays=True), "needs the inbox"),
        (lambda: Processor({}, ["t"], Options(dead_letter_topic="t")), "reads its own dead-letter topic"),
        (lambda: Processor({}, ["t"], Options(guard=True)).run(print), "Use run_in"),
        (lambda: Processor({}, ["t"]).run(async_handler), "nothing would await it"),
        (lambda: GatedConsumer({"isolation.level": "read_uncommitted"}, ["t"]), "must be read_committed"),
    ],
)
def test_a_consumer_that_would_go_wrong_does_not_start(start, words):
    with pytest.raises(SetupError, match=words):
        start()


def test_a_url_that_cannot_be_read_is_not_shown():
    processor = Processor({"group.id": "g"}, ["t"], settings=Settings())
    with pytest.raises(SetupError, match="its URL cannot be read") as refused:
        processor.run_in(lambda: psycopg.connect("postgresql+psycopg://u:hunter2@127.0.0.1:1/d"), print)
    assert "hunter2" not in str(refused.value)
