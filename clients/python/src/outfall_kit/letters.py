"""The dead-letter topic. It tells the world; the row in Postgres is what holds the entity and runs again."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from .event import Event, ProcessingError
from .headers import Header
from .settings import SetupError

_TIMEOUT = 30
_MAX_CAUSE = 1000
_PREFIX = "dead-letter-"
_SHARED = (
    "bootstrap.",
    "metadata.broker.",
    "client.id",
    "security.",
    "sasl.",
    "ssl.",
    "enable.ssl.",
    "oauth_",
)
_PASSING = (KafkaError._MSG_TIMED_OUT, KafkaError._TIMED_OUT, KafkaError._QUEUE_FULL)


def cause_of(text: str) -> str:
    """Text that Postgres and a header can hold."""
    return text[:_MAX_CAUSE].replace("\0", "\ufffd").encode(errors="replace").decode()


def headers_for(event: Event, service: str, sandbox: str | None, attempts: int, cause: str) -> list[Header]:
    ours = {
        "service": service,
        "sandbox": sandbox,
        "topic": event.topic,
        "partition": event.partition,
        "offset": event.offset,
        "timestamp": event.timestamp_ms,
        "attempts": attempts,
        "error": cause,
    }
    kept = [(name, value) for name, value in event.headers if not name.startswith(_PREFIX)]
    return kept + [(_PREFIX + name, str(value).encode()) for name, value in ours.items() if value is not None]


class Letters:
    def __init__(self, config: Mapping[str, Any], topic: str) -> None:
        """`config` is the consumer's, of which it takes the brokers and the login."""
        self._topic = topic
        self._producer = Producer(
            {name: value for name, value in config.items() if name.startswith(_SHARED)}
            | {"acks": "all", "partitioner": "murmur2_random", "linger.ms": 0}
            | {"message.timeout.ms": _TIMEOUT * 1000, "message.max.bytes": 64 << 20}
        )
        self._producer.poll(0)
        try:
            refusal = self._producer.list_topics(topic, _TIMEOUT).topics[topic].error
        except KafkaException as error:
            refusal = error.args[0]
        if refusal is not None and refusal.code() != KafkaError.LEADER_NOT_AVAILABLE:
            raise SetupError(self._refusal(refusal))

    def send(self, event: Event, headers: list[Header]) -> None:
        """Raises KafkaException if it is worth trying again."""
        refusal = self._try(event.key, event.value, headers)
        if refusal is not None and refusal.code() == KafkaError.MSG_SIZE_TOO_LARGE:
            refusal = self._try(event.key, None, [*headers, (_PREFIX + "value-omitted", b"true")])
        if refusal is not None:
            raise (
                KafkaException(refusal)
                if refusal.code() in _PASSING
                else ProcessingError(self._refusal(refusal))
            )

    def _try(self, key: bytes | None, value: bytes | None, headers: Any) -> KafkaError | None:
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

    def _refusal(self, error: KafkaError) -> str:
        return (
            f"cannot write to the dead-letter topic {self._topic!r}: {error.str()}. "
            "Create it, and grant what `outfall policy --consumer --dead-letter-topic` prints."
        )
