"""The fixtures of the tests that need Postgres and Kafka. OUTFALL_TEST_DATABASE and OUTFALL_TEST_BROKERS name
them.
"""

from contextlib import closing

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from rig import RouteMapMock, Topic


@pytest.fixture(scope="session")
def exporter():
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter


@pytest.fixture(autouse=True)
def spans(exporter):
    """Returns a function that lists the spans that have ended during this test."""
    exporter.clear()
    return exporter.get_finished_spans


@pytest.fixture
def topic():
    return Topic()


@pytest.fixture
def route_map(topic):
    with closing(RouteMapMock(topic.name)) as mock:
        yield mock
