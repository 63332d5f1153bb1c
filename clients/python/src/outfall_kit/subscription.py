"""The Kafka consumer setup and the checks that `GatedConsumer` and the processors share."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from .sandboxes.gate import Gate
from .settings import Settings, SetupError

# The consumer must stop at these errors. librdkafka recovers from the others by itself.
_FATAL_ERRORS = (
    KafkaError._AUTO_OFFSET_RESET,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
)

_log = logging.getLogger("outfall_kit")


def open_gate(config: Mapping[str, Any], settings: Settings | None) -> tuple[Gate, dict[str, Any]]:
    """Opens the gate, and derives this version's consumer config from the baseline's.

    With the returned config, librdkafka commits only the offsets that the caller stores.
    """
    settings = settings or Settings.from_env()
    if str(config.get("isolation.level", "read_committed")).strip().lower() != "read_committed":
        raise SetupError("isolation.level must be read_committed, or aborted events are handled. Remove it.")
    group = config.get("group.id") or settings.service
    if not group:
        raise SetupError("neither group.id nor OUTFALL_SERVICE is set. Set one.")
    gate = Gate(settings, group)
    overrides = {
        "group.id": gate.group,
        "isolation.level": "read_committed",
        "enable.auto.commit": True,
        "enable.auto.offset.store": False,
    }
    if settings.routes_url is not None:
        overrides["client.id"] = gate.client_id(config.get("client.id"))
    if gate.sandbox:
        # The route map has set the group's offsets, so the reset applies only to new partitions. Commits are
        # frequent because a release waits for them.
        overrides |= {"auto.offset.reset": "earliest", "auto.commit.interval.ms": 200}
    return gate, {**config, **overrides}


def subscribe(consumer: Consumer, gate: Gate, topics: Sequence[str], **callbacks: Any) -> None:
    """Subscribes, and requests a snapshot of each topic that is not a `^` pattern."""
    consumer.subscribe(list(topics), **callbacks)
    for topic in topics:
        if not topic.startswith("^"):
            gate.watch(topic)


def rewind_to(consumer: Consumer, partition_id: tuple[str, int], offset: int) -> None:
    """Seeks back, so that the consumer receives this offset again. Ignores a partition that was revoked."""
    try:
        consumer.seek(TopicPartition(*partition_id, offset))
    except KafkaException:
        if any((assigned.topic, assigned.partition) == partition_id for assigned in consumer.assignment()):
            raise


def raise_or_log(error: KafkaError) -> None:
    if error.fatal() or error.code() in _FATAL_ERRORS:
        raise KafkaException(error)
    if error.code() != KafkaError._PARTITION_EOF:
        _log.warning("%s", error)


def reject_async_handler(handler: Callable[..., object]) -> None:
    if inspect.iscoroutinefunction(handler):
        raise SetupError(
            "the handler is async, and nothing would await it. Use a synchronous function, or AsyncProcessor."
        )


def reject_awaitable(result: object) -> None:
    """Catches a synchronous handler that returns a coroutine, such as a lambda around an async function."""
    if result is not None and inspect.isawaitable(result):
        raise TypeError("the handler returned an awaitable, and nothing would await it")
