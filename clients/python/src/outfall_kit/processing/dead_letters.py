"""Writes dead letters to the dead-letter topic.

The record on the topic is only for alerts and other readers. The row in `outfall.parked` is what blocks the
entity, and what a retry runs.
"""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from ..context.headers import Header
from ..event import Event, ProcessingError
from ..settings import SetupError

_TIMEOUT = 30
_MAX_CAUSE_CHARS = 1000
_HEADER_PREFIX = "dead-letter-"
# The prefixes of the consumer's settings that the producer needs to reach the brokers and log in.
_CONNECTION_SETTINGS = (
    "bootstrap.",
    "metadata.broker.",
    "client.id",
    "security.",
    "sasl.",
    "ssl.",
    "enable.ssl.",
    "oauth_",
)
_RETRIABLE_ERRORS = (KafkaError._MSG_TIMED_OUT, KafkaError._TIMED_OUT, KafkaError._QUEUE_FULL)


def sanitize_cause(text: str) -> str:
    """Shortens an error's text to fit in a header, and replaces the characters that Postgres cannot store."""
    return text[:_MAX_CAUSE_CHARS].replace("\0", "\ufffd").encode(errors="replace").decode()


def dead_letter_headers(
    event: Event, service: str, sandbox: str | None, attempts: int, cause: str
) -> list[Header]:
    """Returns the event's headers and the `dead-letter-*` headers, which replace any that it already had."""
    added = {
        "service": service,
        "sandbox": sandbox,
        "topic": event.topic,
        "partition": event.partition,
        "offset": event.offset,
        "timestamp": event.timestamp_ms,
        "attempts": attempts,
        "error": cause,
    }
    kept = [(name, value) for name, value in event.headers if not name.startswith(_HEADER_PREFIX)]
    return kept + [
        (_HEADER_PREFIX + name, str(value).encode()) for name, value in added.items() if value is not None
    ]


class DeadLetterProducer:
    def __init__(self, config: Mapping[str, Any], topic: str) -> None:
        """Connects with the brokers and credentials of the consumer's `config`, and checks that the topic
        exists.
        """
        self._topic = topic
        self._producer = Producer(
            {name: value for name, value in config.items() if name.startswith(_CONNECTION_SETTINGS)}
            | {"acks": "all", "partitioner": "murmur2_random", "linger.ms": 0}
            | {"message.timeout.ms": _TIMEOUT * 1000, "message.max.bytes": 64 << 20}
        )
        self._producer.poll(0)
        try:
            failure = self._producer.list_topics(topic, _TIMEOUT).topics[topic].error
        except KafkaException as error:
            failure = error.args[0]
        if failure is not None and failure.code() != KafkaError.LEADER_NOT_AVAILABLE:
            raise SetupError(self._topic_error(failure))

    def send(self, event: Event, headers: list[Header]) -> None:
        """Sends the dead letter and waits for the broker. A record that is too large is sent without its
        value.

        Raises KafkaException if a retry may succeed, and ProcessingError otherwise.
        """
        failure = self._try_to_send(event.key, event.value, headers)
        if failure is not None and failure.code() == KafkaError.MSG_SIZE_TOO_LARGE:
            failure = self._try_to_send(
                event.key, None, [*headers, (_HEADER_PREFIX + "value-omitted", b"true")]
            )
        if failure is None:
            return
        if failure.code() in _RETRIABLE_ERRORS:
            raise KafkaException(failure)
        raise ProcessingError(self._topic_error(failure))

    def _try_to_send(self, key: bytes | None, value: bytes | None, headers: Any) -> KafkaError | None:
        outcome: Future[KafkaError | None] = Future()
        try:
            self._producer.produce(
                self._topic,
                value,
                key,
                headers=headers,
                on_delivery=lambda error, _: outcome.set_result(error),
            )
        except KafkaException as error:
            outcome.set_result(error.args[0])
        while not outcome.done():
            self._producer.poll(0.05)
        return outcome.result()

    def _topic_error(self, error: KafkaError) -> str:
        return (
            f"cannot write to the dead-letter topic {self._topic!r}: {error.str()}. "
            "Create it, and grant what `outfall policy --consumer --dead-letter-topic` prints."
        )
