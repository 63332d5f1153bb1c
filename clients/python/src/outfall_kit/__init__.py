"""Outfall's consumer kit.

Use `Processor` to handle each event once and in order, or `GatedConsumer` if you only need sandboxes. `Inbox`
and `Gate` add the same features to your own poll loop. `set_baggage` and `stamp` pass a record's routing key
on.
"""

from .consumer import GatedConsumer
from .context.baggage import baggage_header, routing_key, set_baggage
from .event import Event, ProcessingError
from .processing.inbox_store import Inbox
from .processing.options import Options
from .processing.processor import Processor
from .producer import StampingProducer, stamp
from .sandboxes.gate import Decision, Gate
from .settings import Settings, SetupError

__all__ = [
    "Decision",
    "Event",
    "Gate",
    "GatedConsumer",
    "Inbox",
    "Options",
    "ProcessingError",
    "Processor",
    "Settings",
    "SetupError",
    "StampingProducer",
    "baggage_header",
    "routing_key",
    "set_baggage",
    "stamp",
]
