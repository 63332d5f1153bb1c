"""The consumer's side of Outfall: one owner for each record, and one effect for each event, in order."""

from .baggage import baggage_header, routing_key, set_baggage
from .consumer import GatedConsumer
from .event import Event, ProcessingError
from .gate import Decision, Gate
from .options import Options
from .processor import Processor
from .producer import StampingProducer, stamp
from .settings import Settings, SetupError
from .tables import Inbox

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
