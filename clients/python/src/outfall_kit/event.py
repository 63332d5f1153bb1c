"""The form of a Kafka record that a processor's handler receives."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from confluent_kafka import Message

from .context.headers import Header

# The guard accepts the same numbers.
_SEQUENCE = re.compile(r"[0-9]{1,18}")


class ProcessingError(Exception):
    """The reason why a running consumer stopped.

    If the message names a record, its offset was not committed, so Kafka delivers it again after a restart.
    """


@dataclass(frozen=True, slots=True)
class Event:
    """A Kafka record, either just consumed or read back from the table `outfall.parked`.

    Its `str` and `repr` omit the key, value and headers, so that logging an event does not reveal its
    payload.
    """

    topic: str
    partition: int
    offset: int
    timestamp_ms: int
    """The record's timestamp in milliseconds since the Unix epoch."""
    key: bytes | None = field(repr=False)
    value: bytes | None = field(repr=False)
    headers: Sequence[Header] = field(repr=False)

    @staticmethod
    def of(message: Message) -> "Event":
        """Copies a record that confluent-kafka returned."""
        # These getters are typed as optional, but only an error message lacks their values.
        untyped: Any = message
        return Event(
            untyped.topic(),
            untyped.partition(),
            untyped.offset(),
            untyped.timestamp()[1],
            untyped.key(),
            untyped.value(),
            headers_of(untyped),
        )

    @property
    def id(self) -> str | None:
        """The event's id, which its duplicates share. None if the `id` header is missing or malformed."""
        return self._text_header("id")

    @property
    def type(self) -> str | None:
        """The event's type, such as `MoneyDeposited`. None if the `type` header is missing or malformed."""
        return self._text_header("type")

    @property
    def sequence(self) -> int | None:
        """The event's number within its entity. None if the `sequence` header is missing or malformed."""
        text = self._text_header("sequence")
        return int(text) if text and _SEQUENCE.fullmatch(text) else None

    def header(self, name: str) -> str | None:
        """Returns the value of the last header with this name as text, or None if there is no such value."""
        value = self._last_header(name)
        return None if value is None else value.decode(errors="replace")

    def _text_header(self, name: str) -> str | None:
        try:
            return (self._last_header(name) or b"").decode() or None
        except UnicodeDecodeError:
            return None

    def _last_header(self, name: str) -> bytes | None:
        return next((value for header_name, value in reversed(self.headers) if header_name == name), None)

    def __str__(self) -> str:
        return f"{self.topic} [{self.partition}] @{self.offset}"


def headers_of(message: Any) -> Sequence[Header]:
    """Returns the record's headers. Raises ProcessingError if a header's name is not UTF-8."""
    try:
        return message.headers() or ()
    except (SystemError, UnicodeDecodeError):
        raise ProcessingError(
            f"{message.topic()} [{message.partition()}] @{message.offset()} has a header whose name is not "
            "UTF-8, so confluent-kafka cannot read its headers. Move the group's offset past it."
        ) from None
