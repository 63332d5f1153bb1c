"""Tests `emit`, `set_baggage`, `Inbox` and the engine hook on each kind of connection."""

import asyncio
import json
from contextlib import AsyncExitStack, contextmanager
from decimal import Decimal

import asyncpg
import psycopg
import pytest
from opentelemetry import baggage, context, trace
from outfall_kit import EncodedJson, Inbox, SetupError, emit, propagate_context, set_baggage
from outfall_kit.testing import make_event, run_handler
from psycopg.rows import dict_row
from rig import DATABASE, async_engine, emitted, engine, new_traceparent, result_of, unique_name
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, scoped_session, sessionmaker

KINDS = [
    "psycopg",
    "psycopg cursor",
    "psycopg async",
    "psycopg async cursor",
    "asyncpg",
    "asyncpg from a pool",
    "sqlalchemy connection",
    "sqlalchemy session",
    "sqlalchemy scoped session",
    "sqlalchemy async connection",
    "sqlalchemy async session",
    "sqlalchemy async scoped session",
    "sqlalchemy async session on psycopg",
]


class Base(DeclarativeBase):
    pass


class OutboxRow(Base):
    __tablename__ = "outbox"
    __table_args__ = {"schema": "outfall"}
    aggregatetype: Mapped[str] = mapped_column(primary_key=True)


async def open_connection(stack, kind, autocommit):
    """Returns what the kit receives, and a function that commits."""
    if kind.startswith("psycopg"):
        connection_class = psycopg.AsyncConnection if "async" in kind else psycopg.Connection
        connection = await result_of(
            connection_class.connect(DATABASE, autocommit=autocommit, row_factory=dict_row)
        )
        stack.push_async_callback(lambda: result_of(connection.close()))
        return connection.cursor() if "cursor" in kind else connection, connection.commit
    if kind.startswith("asyncpg"):
        if "pool" in kind:
            pool = await stack.enter_async_context(asyncpg.create_pool(DATABASE, min_size=1))
            connection = await stack.enter_async_context(pool.acquire())
        else:
            connection = await asyncpg.connect(DATABASE)
            stack.push_async_callback(connection.close)
        await connection.set_type_codec("jsonb", schema="pg_catalog", encoder=json.dumps, decoder=json.loads)
        if not autocommit:
            await connection.execute("BEGIN")
        return connection, lambda: connection.execute("COMMIT")
    options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
    if "async" in kind:
        bind = async_engine("psycopg" if "psycopg" in kind else "asyncpg", **options)
        sessions = async_sessionmaker(bind)
        scoped = async_scoped_session(sessions, lambda: kind)
    else:
        bind = engine(**options)
        sessions = sessionmaker(bind)
        scoped = scoped_session(sessions)
    connection = (
        scoped if "scoped" in kind else sessions() if "session" in kind else await result_of(bind.connect())
    )
    stack.push_async_callback(lambda: result_of(connection.close()))
    return connection, connection.commit


def in_transaction(kind, work, *, commits=True, autocommit=False):
    async def run():
        async with AsyncExitStack() as stack:
            connection, commit = await open_connection(stack, kind, autocommit)
            result = await result_of(work(connection))
            if commits:
                await result_of(commit())
            return result

    return asyncio.run(run())


@contextmanager
def request(key="k7"):
    """Makes a routing key and a span current, as a web framework would. Yields the metadata that events must
    get.
    """
    token = context.attach(baggage.set_baggage("routing-key", key))
    try:
        with trace.get_tracer("test").start_as_current_span("request") as span:
            ids = span.get_span_context()
            traceparent = f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"
            yield {"baggage": f"routing-key={key}", "traceparent": traceparent}
    finally:
        context.detach(token)


@pytest.mark.parametrize("kind", KINDS)
def test_emit_writes_the_payload_and_the_context_in_the_callers_transaction(kind):
    name = unique_name()
    payload = {"amount": Decimal("12345678901234567890.10")}
    with request() as expected:
        in_transaction(kind, lambda each: emit(each, name, 7, "Lost", {}), commits=False)
        event_id = in_transaction(
            kind, lambda each: emit(each, name, 7, "Paid", payload, metadata={"a": "1"})
        )
    assert emitted(name, "id") == [event_id]
    assert emitted(name, "payload::text") == ['{"amount": 12345678901234567890.10}']
    assert emitted(name, "concat_ws(' ', aggregateid, type, sequence)") == ["7 Paid 1"]
    assert emitted(name, "metadata") == [expected | {"a": "1"}]


@pytest.mark.parametrize("kind", ["psycopg", "asyncpg", "sqlalchemy async session"])
def test_emit_writes_tombstones_and_encoded_json_without_a_number_or_a_context(kind):
    name = unique_name()
    for payload in (None, EncodedJson("null"), EncodedJson(b'{"a": 1}')):
        in_transaction(
            kind, lambda each, payload=payload: emit(each, name, None, None, payload, numbered=False)
        )
    assert emitted(name, "payload::text") == [None, "null", '{"a": 1}']
    assert emitted(name, "sequence IS NULL AND metadata IS NULL") == [True] * 3


def test_an_error_of_emit_does_not_list_the_payload():
    with pytest.raises(DBAPIError, match="aggregateid is NULL") as failed:
        in_transaction(
            "sqlalchemy session", lambda each: emit(each, "account", None, "Paid", {"a": "hunter2"})
        )
    assert "hunter2" not in str(failed.value)


def test_emit_refuses_an_engine_because_it_has_no_transaction():
    for each in (engine(), async_engine()):
        with pytest.raises(SetupError, match="an engine has no transaction"):
            emit(each, "account", "ana", "Paid", {})


@pytest.mark.parametrize("kind", KINDS)
def test_set_baggage_tags_the_later_events_of_its_transaction(kind):
    name = unique_name()

    async def work(connection):
        with request() as expected:
            await result_of(set_baggage(connection))
        await result_of(emit(connection, name, "ana", "Paid", {}))
        return expected

    expected = in_transaction(kind, work)
    assert emitted(name, "metadata") == [expected]


@pytest.mark.parametrize("kind", KINDS)
def test_autocommit_is_refused_where_it_would_lose_something(kind):
    with pytest.raises(SetupError, match="autocommit mode"):
        in_transaction(kind, set_baggage, autocommit=True)
    with pytest.raises(SetupError, match="Open a transaction first"):
        in_transaction(kind, lambda each: Inbox("billing").accept(each, make_event()), autocommit=True)


def test_set_baggage_works_in_a_transaction_of_an_autocommit_connection():
    with psycopg.connect(DATABASE, autocommit=True) as connection, connection.transaction(), request():
        set_baggage(connection)
        assert connection.execute("SHOW outfall.baggage").fetchone() == ("routing-key=k7",)


@pytest.mark.parametrize("kind", KINDS)
def test_the_inbox_accepts_an_event_until_a_transaction_has_committed_it(kind):
    inbox = Inbox(unique_name())
    event = make_event()
    answers = [
        in_transaction(kind, lambda each: inbox.accept(each, event), commits=commits)
        for commits in (False, True, True)
    ]
    assert answers == [True, True, False]


def test_an_answer_of_the_inbox_that_was_not_awaited_does_not_count_as_true():
    with pytest.raises(TypeError, match="Await `accept`"):
        in_transaction("asyncpg", lambda each: bool(Inbox("billing").accept(each, make_event())))


def test_the_hook_gives_each_transaction_its_own_context():
    name = unique_name()
    hooked = engine()
    propagate_context(hooked)
    with hooked.connect() as connection, Session(connection) as session:
        with request("k1") as first, session.begin():
            session.add(OutboxRow(aggregatetype=name))
        with request("k2") as second, session.begin():
            session.execute(text("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"))
            session.begin_nested().rollback()
            session.add(OutboxRow(aggregatetype=name))
        with session.begin():
            session.add(OutboxRow(aggregatetype=name))
    assert emitted(name, "metadata") == [first, second, None]


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
def test_the_hook_keeps_concurrent_tasks_apart(driver):
    name = unique_name()
    hooked = async_engine(driver)
    propagate_context(hooked)

    async def insert(key):
        with request(key) as expected:
            async with async_sessionmaker(hooked).begin() as session:
                session.add(OutboxRow(aggregatetype=name + key))
        assert emitted(name + key, "metadata") == [expected]

    async def run():
        await asyncio.gather(insert("k1"), insert("k2"))

    asyncio.run(run())


def test_the_hook_refuses_to_lose_a_context_under_autocommit():
    hooked = engine(isolation_level="AUTOCOMMIT")
    propagate_context(hooked)
    with hooked.connect() as connection:
        assert connection.scalar(text("SELECT 1")) == 1
    with hooked.connect() as connection, request(), pytest.raises(SetupError, match="autocommit mode"):
        connection.execute(text("SELECT 1"))


def test_the_test_helper_gives_the_transaction_the_events_context():
    traceparent = new_traceparent()
    sql = "SELECT current_setting('outfall.baggage'), left(current_setting('outfall.traceparent'), 35)"
    with psycopg.connect(DATABASE) as connection:
        event = make_event(routing_key="k7", traceparent=traceparent)
        row = run_handler(lambda _, each: each.execute(sql).fetchone(), event, connection)
    assert row == ("routing-key=k7", traceparent[:35])
