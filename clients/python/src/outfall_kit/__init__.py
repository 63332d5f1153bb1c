"""The consumer's side of Outfall: one owner for each record, among the versions of a service."""

from .baggage import baggage_header, routing_key, set_baggage
from .consumer import GatedConsumer
from .gate import Decision, Gate
from .producer import StampingProducer, stamp
from .settings import Settings, SetupError

__all__ = [
    "Decision",
    "Gate",
    "GatedConsumer",
    "Settings",
    "SetupError",
    "StampingProducer",
    "baggage_header",
    "routing_key",
    "set_baggage",
    "stamp",
]
