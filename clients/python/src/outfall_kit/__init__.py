"""Outfall's kit for Python.

Use `emit` to write an event to the outbox. Use `Processor` or `AsyncProcessor` to handle each event once and
in order, or `GatedConsumer` if you only need sandboxes. `Inbox` and `Gate` add the same features to your own
poll loop. `propagate_context`, `set_baggage` and `stamp` pass the routing key and the trace on to events that
you write in other ways. `outfall_kit.testing` runs a handler without Kafka.
"""

from .consumer import GatedConsumer
from .context.baggage import baggage_header, routing_key
from .database.transaction_context import propagate_context, set_baggage
from .event import Event, ProcessingError
from .inbox import Inbox
from .outbox import emit
from .payload import EncodedJson, Payload
from .processing.async_processor import AsyncProcessor
from .processing.options import Options
from .processing.processor import Processor
from .producer import StampingProducer, stamp
from .sandboxes.gate import Decision, Gate
from .settings import Settings, SetupError

__all__ = [
    "AsyncProcessor",
    "Decision",
    "EncodedJson",
    "Event",
    "Gate",
    "GatedConsumer",
    "Inbox",
    "Options",
    "Payload",
    "ProcessingError",
    "Processor",
    "Settings",
    "SetupError",
    "StampingProducer",
    "baggage_header",
    "emit",
    "propagate_context",
    "routing_key",
    "set_baggage",
    "stamp",
]
