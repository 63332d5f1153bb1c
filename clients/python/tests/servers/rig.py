"""Helpers for the tests that need servers."""

import asyncio
import inspect
import json
import os
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import asyncpg
import psycopg
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from outfall_kit import AsyncProcessor, Processor, Settings
from outfall_kit.coroutines import run_blocking
from sqlalchemy import NullPool, create_engine, make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

DATABASE = os.environ["OUTFALL_TEST_DATABASE"]
BROKERS = os.environ["OUTFALL_TEST_BROKERS"]
TIMEOUT = 30
LIBRARIES = ["psycopg", "sqlalchemy", "psycopg-async", "asyncpg", "sqlalchemy-async"]
BASELINE = Settings()


def unique_name():
    return f"python-{uuid4().hex}"


def new_traceparent():
    return f"00-{uuid4().hex}-b7ad6b7169203331-01"


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition did not become true in time"
        time.sleep(0.02)


def query(sql, *arguments):
    with psycopg.connect(DATABASE, autocommit=True) as connection:
        cursor = connection.execute(sql, arguments)
        return cursor.fetchall() if cursor.description else None


def emitted(aggregatetype, column):
    rows = query(
        f"SELECT {column} FROM outfall.outbox WHERE aggregatetype = %s ORDER BY created_at", aggregatetype
    )
    return [row[0] for row in rows]


async def result_of(returned):
    """Lets one test body serve blocking and async connections."""
    return await returned if inspect.isawaitable(returned) else returned


async def execute(connection, sql):
    is_sqlalchemy = isinstance(connection, Session | AsyncSession)
    await result_of(connection.execute(text(sql) if is_sqlalchemy else sql))


def engine(url=DATABASE, **options):
    return create_engine(make_url(url).set(drivername="postgresql+psycopg"), poolclass=NullPool, **options)


def async_engine(driver="asyncpg", url=DATABASE, **options):
    return create_async_engine(
        make_url(url).set(drivername=f"postgresql+{driver}"), poolclass=NullPool, **options
    )


def connector(library, url=DATABASE):
    """Returns what an application that uses this library passes to `run_in`."""
    return {
        "psycopg": lambda: psycopg.connect(url),
        "psycopg-async": lambda: psycopg.AsyncConnection.connect(url),
        "asyncpg": lambda: asyncpg.connect(url),
        "sqlalchemy": sessionmaker(engine(url)),
        "sqlalchemy-async": async_sessionmaker(async_engine(url=url)),
    }[library]


@contextmanager
def processing(library, topic, options, handler, settings=BASELINE, url=DATABASE):
    """Runs the library's processor on a thread, and yields a future of its end. `handler` is always async."""
    is_async = "async" in library
    processor = (AsyncProcessor if is_async else Processor)(topic.config, [topic.name], options, settings)
    connect = connector(library, url)
    ended = Future()

    def run():
        try:
            if is_async:
                asyncio.run(processor.run_in(connect, handler))
            else:
                processor.run_in(connect, lambda *arguments: run_blocking(handler(*arguments)))
            ended.set_result(None)
        except Exception as error:
            ended.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        yield ended
    finally:
        processor.stop()
        ended.exception(TIMEOUT)


@cache
def admin():
    return AdminClient({"bootstrap.servers": BROKERS})


@cache
def producer():
    return Producer({"bootstrap.servers": BROKERS, "linger.ms": 0})


class Topic:
    """A new topic with one partition. Its name is also that of its consumer group."""

    def __init__(self):
        self.name = unique_name()
        self.config = {
            "bootstrap.servers": BROKERS,
            "group.id": self.name,
            "auto.offset.reset": "earliest",
            "fetch.wait.max.ms": 20,
        }
        admin().create_topics([NewTopic(self.name, 1, 1)])[self.name].result(TIMEOUT)
        wait_for(lambda: producer().list_topics(self.name, TIMEOUT).topics[self.name].partitions)

    def send(self, *events):
        for event in events:
            producer().produce(self.name, event.value, event.key, headers=event.headers)
        assert producer().flush(TIMEOUT) == 0

    def committed(self, group=None):
        consumer = Consumer(self.config | {"group.id": group or self.name})
        try:
            return max(consumer.committed([TopicPartition(self.name, 0)], TIMEOUT)[0].offset, 0)
        finally:
            consumer.close()


class RouteMapMock:
    """A route map on loopback, in which the sandbox `pr-1` owns every record with the routing key `k7`."""

    def __init__(self, service):
        self.service = service
        self.group = f"{service}.pr-1-ab"
        self.paths = []
        self.reports = []
        self.report_status = 200
        self.conflict = None
        mock = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                mock.paths.append(self.path)
                self.reply(*mock._get(self.path))

            def do_POST(self):
                report = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                is_right_path = self.path == f"/v1/services/{service}/sandboxes/pr-1-ab/parked"
                if is_right_path and self.headers["Content-Type"] == "application/json":
                    mock.reports.append(report)
                self.reply(mock.report_status, {})

            def reply(self, status, document):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(document).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{self._server.server_port}"
        self.baseline = Settings(routes_url=url)
        self.sandbox = Settings(routes_url=url, sandbox="pr-1")

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _get(self, path):
        if "/snapshot" in path:
            claim = {"key": "k7", "sandbox": "pr-1-ab", "start": {self.service: {}}, "end": None}
            sealed = {self.service: {"0": "1000"}}
            return 200, {"service": self.service, "store": "s", "sealed": sealed, "claims": [claim]}
        if self.conflict:
            return 409, {"message": self.conflict}
        return 200, {"sandbox": "pr-1-ab", "group": self.group, "state": "open"}
