"""Tests the processors with each library, and the gated consumer."""

import asyncio
import traceback
from contextlib import suppress
from itertools import pairwise

import psycopg
import pytest
from opentelemetry.trace import SpanKind, StatusCode
from outfall_kit import (
    AsyncProcessor,
    GatedConsumer,
    Options,
    ProcessingError,
    Processor,
    SetupError,
    routing_key,
)
from outfall_kit.testing import make_event
from rig import (
    BASELINE,
    DATABASE,
    LIBRARIES,
    TIMEOUT,
    Topic,
    admin,
    async_engine,
    connector,
    emitted,
    engine,
    execute,
    new_traceparent,
    processing,
    query,
    result_of,
    unique_name,
    wait_for,
)
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import sessionmaker


@pytest.fixture(scope="module")
def dead_letter_topic():
    return Topic().name


async def emit_with_plain_sql(event, connection):
    await execute(connection, f"SELECT outfall.emit('{event.topic}', '{event.id}', 'Booked', '1')")


def parked_ids(topic):
    rows = query(
        "SELECT encode(id, 'escape') FROM outfall.parked WHERE topic = %s ORDER BY number", topic.name
    )
    return [row[0] for row in rows]


@pytest.mark.parametrize("library", LIBRARIES)
def test_each_event_runs_once_with_its_own_key_and_trace_also_if_it_was_parked(
    library, topic, spans, dead_letter_topic
):
    async def handler(event, connection):
        await emit_with_plain_sql(event, connection)
        if event.id == "swallows":
            with suppress(Exception):
                await execute(connection, "SELECT 1 / 0")

    parents = [new_traceparent(), new_traceparent()]
    first = make_event("ana", id="first", sequence=1, routing_key="k1", traceparent=parents[0])
    early = make_event("ana", id="early", sequence=2, routing_key="k2", traceparent=parents[1])
    topic.send(
        early, first, first, make_event("bob", id="swallows"), make_event("ana", id="last", sequence=3)
    )
    options = Options(inbox=True, guard=True, workers=2, attempts=1, dead_letter_topic=dead_letter_topic)
    with processing(library, topic, options, handler):
        wait_for(lambda: len(emitted(topic.name, "id")) >= 3 and parked_ids(topic) == ["swallows"])

    assert emitted(topic.name, "aggregateid") == ["first", "early", "last"]
    assert emitted(topic.name, "metadata ->> 'baggage'") == ["routing-key=k1", "routing-key=k2", None]
    span_of = {span.attributes["messaging.message.id"]: span for span in spans()}
    written = emitted(topic.name, "metadata ->> 'traceparent'")
    for event_id, parent, child in zip(["first", "early"], parents, written, strict=False):
        span = span_of[event_id]
        assert parent == f"00-{span.context.trace_id:032x}-{span.parent.span_id:016x}-01"
        assert child.startswith(f"{parent[:35]}-{span.context.span_id:016x}-")
    assert span_of["last"].parent is None
    assert span_of["swallows"].status.status_code is StatusCode.ERROR
    assert (len(spans()), topic.committed()) == (4, 5)


@pytest.mark.parametrize("library", ["sqlalchemy", "sqlalchemy-async"])
def test_a_session_that_commits_or_rolls_back_cannot_break_exactly_once(library, topic, dead_letter_topic):
    attempts = []

    async def handler(event, session):
        attempts.append(event.id)
        await emit_with_plain_sql(event, session)
        match event.id:
            case "commits":
                await result_of(session.commit())
            case "commits and fails once":
                await result_of(session.commit())
                assert attempts.count(event.id) > 1
            case "undoes a savepoint":
                savepoint = await result_of(session.begin_nested())
                await emit_with_plain_sql(event, session)
                await result_of(savepoint.rollback())
            case "rolls back":
                await result_of(session.rollback())
            case "closes":
                await result_of(session.close())
            case "commits the connection":
                with suppress(Exception):
                    await result_of((await result_of(session.connection())).commit())
            case "rolls the connection back":
                await result_of((await result_of(session.connection())).rollback())

    handled = ["commits", "commits and fails once", "undoes a savepoint"]
    dead = ["rolls back", "closes", "commits the connection", "rolls the connection back"]
    topic.send(*(make_event(name, id=name) for name in handled + dead))
    options = Options(inbox=True, attempts=2, backoff=0, dead_letter_topic=dead_letter_topic)
    with processing(library, topic, options, handler):
        wait_for(lambda: len(parked_ids(topic) + emitted(topic.name, "id")) >= len(handled + dead))
    assert (emitted(topic.name, "aggregateid"), parked_ids(topic)) == (handled, dead)


@pytest.mark.parametrize("library", ["sqlalchemy", "sqlalchemy-async"])
def test_a_permanent_error_is_recognised_inside_sqlalchemys_wrapper(library, topic):
    topic.send(*(make_event("ana", "hunter2", sequence=sequence) for sequence in (2, 3)))
    with processing(library, topic, Options(guard=True, max_parked=1), emit_with_plain_sql) as ended:
        error = ended.exception(TIMEOUT)
    assert isinstance(error, ProcessingError) and "Raise max_parked" in str(error)
    assert "hunter2" not in "".join(traceback.format_exception(error))


def test_a_handlers_sql_parameters_stay_out_of_logs_and_tracebacks(topic, caplog):
    async def handler(event, session):
        session.execute(text("SELECT 1 / 0, CAST(:value AS text)"), {"value": event.value.decode()})

    topic.send(make_event("ana", "hunter2"))
    with processing("sqlalchemy", topic, Options(attempts=1), handler) as ended:
        printed = "".join(traceback.format_exception(ended.exception(TIMEOUT)))
    assert "division by zero" in printed and "hunter2" not in printed + caplog.text


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_sandbox_reports_its_parked_events_before_it_commits_and_handles_nothing_twice(
    library, topic, route_map, dead_letter_topic, caplog
):
    handled = []

    async def handler(event, _):
        handled.append(event.id)
        assert event.id != "fails"

    def send(key, event_id, sequence):
        topic.send(make_event(key, id=event_id, sequence=sequence, routing_key="k7"))

    options = Options(inbox=True, guard=True, attempts=1, dead_letter_topic=dead_letter_topic)
    send("ana", "1", 1)
    send("ana", "3", 3)
    send("ana", "2", 2)
    with processing(library, topic, options, handler, route_map.sandbox):
        wait_for(lambda: len(route_map.reports) >= 5)
        assert [report["count"] for report in route_map.reports] == [1, 2, 1, 0, 0]
        route_map.report_status = 503
        send("bob", "fails", 1)
        wait_for(lambda: len(route_map.reports) >= 7)
    assert handled == ["1", "2", "3", "fails"]
    assert topic.committed(route_map.group) == 3
    assert (
        f"is a dead letter. See `outfall inbox list --service {topic.name} --sandbox pr-1-ab`." in caplog.text
    )

    # After a restart, the record is only a duplicate, but the report that it owes is still sent.
    route_map.report_status = 200
    sent = len(route_map.reports)
    with processing(library, topic, options, handler, route_map.sandbox):
        wait_for(lambda: len(route_map.reports) > sent)
    assert (route_map.reports[-1]["count"], len(handled), topic.committed(route_map.group)) == (1, 4, 4)
    assert all(earlier["as_of"] < later["as_of"] for earlier, later in pairwise(route_map.reports))


def test_a_processor_works_in_a_database_without_outfalls_sql(topic):
    keys = []

    async def handler(*_):
        keys.append(routing_key())

    name = unique_name()
    query(f'CREATE DATABASE "{name}" TEMPLATE template0')
    url = make_url(DATABASE).set(database=name).render_as_string(hide_password=False)
    topic.send(make_event("ana", routing_key="k7", traceparent=new_traceparent()))
    try:
        with processing("psycopg", topic, Options(), handler, url=url) as ended:
            wait_for(lambda: keys or ended.done())
    finally:
        query(f'DROP DATABASE "{name}" WITH (FORCE)')
    assert (ended.result(), keys) == (None, ["k7"])


@pytest.mark.parametrize("library", ["psycopg-async", "asyncpg", "sqlalchemy-async"])
def test_a_cancellation_rolls_back_running_handlers_and_commits_only_finished_records(library, topic):
    async def run():
        is_stuck = asyncio.Event()

        async def handler(event, connection):
            await emit_with_plain_sql(event, connection)
            if event.id == "stuck":
                is_stuck.set()
                await execute(connection, "SELECT pg_sleep(60)")

        processor = AsyncProcessor(topic.config, [topic.name], Options(inbox=True), BASELINE)
        running = asyncio.create_task(processor.run_in(connector(library), handler))
        await asyncio.wait_for(is_stuck.wait(), TIMEOUT)
        running.cancel()
        await asyncio.wait([running], timeout=10)
        assert running.cancelled()
        assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("outfall")]

    topic.send(make_event("ana", id="finished"), make_event("ana", id="stuck"))
    asyncio.run(run())
    assert (emitted(topic.name, "aggregateid"), topic.committed()) == (["finished"], 1)


@pytest.mark.parametrize("library", ["psycopg-async", "asyncpg", "sqlalchemy-async"])
def test_a_failed_attempt_is_undone_even_if_it_left_a_statement_running(library, topic):
    attempts = []
    background = []

    async def handler(event, connection):
        attempts.append(event.id)
        await emit_with_plain_sql(event, connection)
        if len(attempts) == 1:
            background.append(
                asyncio.gather(execute(connection, "SELECT pg_sleep(0.2)"), return_exceptions=True)
            )
            await asyncio.sleep(0.05)
            raise ArithmeticError

    topic.send(make_event("ana", id="fails once"), make_event("ana", id="next"))
    with processing(library, topic, Options(inbox=True), handler):
        wait_for(lambda: "next" in emitted(topic.name, "aggregateid"))
    assert attempts == ["fails once", "fails once", "next"]
    assert emitted(topic.name, "aggregateid") == ["fails once", "next"]


def test_a_stop_waits_for_a_running_handler_without_blocking_the_event_loop(topic):
    processor = AsyncProcessor(topic.config, [topic.name], settings=BASELINE)

    async def handler(_):
        processor.stop()
        # The processor starts to close during this time, and the handler needs the event loop to go on.
        await asyncio.sleep(0.3)

    topic.send(make_event("ana"), make_event("ana"))
    asyncio.run(asyncio.wait_for(processor.run(handler), 20))
    assert topic.committed() == 1


def test_a_stray_cancellation_in_a_handler_stops_the_processor_with_an_error(topic):
    async def handler(_):
        raise asyncio.CancelledError

    topic.send(make_event("ana"))
    processor = AsyncProcessor(topic.config, [topic.name], settings=BASELINE)
    with pytest.raises(ProcessingError, match="@0 was cancelled"):
        asyncio.run(asyncio.wait_for(processor.run(handler), TIMEOUT))
    assert topic.committed() == 0


@pytest.mark.parametrize(
    ("processor_class", "connect", "words"),
    [
        (Processor, connector("asyncpg"), "Use AsyncProcessor"),
        (Processor, connector("sqlalchemy-async"), "Use AsyncProcessor"),
        (Processor, sessionmaker(engine(isolation_level="AUTOCOMMIT")), "AUTOCOMMIT"),
        (Processor, sessionmaker(), "only one engine"),
        (Processor, lambda: sessionmaker(engine())(), "sessionmaker itself"),
        (AsyncProcessor, lambda: psycopg.connect(DATABASE), "would block the event loop"),
        (AsyncProcessor, connector("sqlalchemy"), "would block the event loop"),
        (AsyncProcessor, async_sessionmaker(async_engine(isolation_level="AUTOCOMMIT")), "AUTOCOMMIT"),
    ],
)
def test_a_connection_that_would_go_wrong_is_refused_at_the_start(processor_class, connect, words):
    processor = processor_class({"group.id": "g"}, ["t"], settings=BASELINE)
    with pytest.raises(SetupError, match=words):
        asyncio.run(result_of(processor.run_in(connect, print)))


def test_a_gated_consumer_announces_itself_and_gives_each_attempt_a_span(topic, route_map, spans):
    def handler(_):
        if not spans():
            raise ArithmeticError("hunter2")

    parent = new_traceparent()
    topic.send(make_event(routing_key="k7"), make_event("ana", id="e1", traceparent=parent))
    with GatedConsumer(topic.config, [topic.name], route_map.baseline) as consumer:

        def has_retried():
            with suppress(ArithmeticError):
                consumer.poll(handler, 0.1)
            return len(spans()) == 2

        wait_for(has_retried)
        group = admin().describe_consumer_groups([topic.name])[topic.name].result(TIMEOUT)
    assert [member.client_id for member in group.members] == [f"rdkafka-outfall-gate[{topic.name}]"]
    assert consumer.gate.client_id("mine") == f"mine-outfall-gate[{topic.name}]"
    failed, retried = spans()
    assert (failed.status.status_code, failed.attributes["error.type"]) == (
        StatusCode.ERROR,
        "ArithmeticError",
    )
    assert "hunter2" not in failed.to_json()
    assert (retried.name, retried.kind) == (f"process {topic.name}", SpanKind.CONSUMER)
    assert f"{retried.context.trace_id:032x}" in parent
    assert dict(retried.attributes) == {
        "messaging.system": "kafka",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": topic.name,
        "messaging.destination.partition.id": "0",
        "messaging.kafka.offset": 1,
        "messaging.consumer.group.name": topic.name,
        "messaging.message.id": "e1",
    }


def test_a_sandbox_does_not_start_while_the_baseline_has_members_without_a_gate(topic, route_map):
    route_map.conflict = "the group has 2 members without a gate"
    with pytest.raises(SetupError, match=route_map.conflict):
        GatedConsumer(topic.config | {"group.id": "a b"}, [topic.name], route_map.sandbox)
    assert route_map.paths == ["/v1/services/a%20b/sandboxes/pr-1?baseline_group=a%20b"]
