"""A record as a handler gets it, whether it comes from Kafka or was parked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from confluent_kafka import Message

from .headers import Header


class ProcessingError(Exception):
    """Why a consumer has stopped. The record that it names has not been committed."""


@dataclass(frozen=True, slots=True)
class Event:
    topic: str
    partition: int
    offset: int
    timestamp_ms: int
    key: bytes | None = field(repr=False)
    value: bytes | None = field(repr=False)
    headers: Sequence[Header] = field(repr=False)

    @staticmethod
    def of(message: Message) -> "Event":
        it: Any = message
        return Event(
            it.topic(), it.partition(), it.offset(), it.timestamp()[1], it.key(), it.value(), headers_of(it)
        )

    def header(self, name: str) -> str | None:
        """The last of this name, as text."""
        value = next((value for known, value in reversed(self.headers) if known == name), None)
        return None if value is None else value.decode(errors="replace")

    def __str__(self) -> str:
        return f"{self.topic} [{self.partition}] @{self.offset}"


def headers_of(message: Any) -> Sequence[Header]:
    try:
        return message.headers() or ()
    except (SystemError, UnicodeDecodeError):
        raise ProcessingError(
            f"{message.topic()} [{message.partition()}] @{message.offset()} has a header whose name is not "
            "UTF-8, so confluent-kafka cannot read its headers. Move the group's offset past it."
        ) from None
