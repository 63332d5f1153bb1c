"""What the gated consumer and the processor both do with Kafka's consumer."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from .gate import Gate
from .settings import Settings, SetupError

# librdkafka gets over the others by itself.
_FINAL = (
    KafkaError._AUTO_OFFSET_RESET,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
)

_log = logging.getLogger("outfall_kit")


def open_gate(config: Mapping[str, Any], settings: Settings | None) -> tuple[Gate, dict[str, Any]]:
    """With the config for this version's consumer, which commits only the offsets that are stored."""
    settings = settings or Settings.from_env()
    if str(config.get("isolation.level", "read_committed")).strip().lower() != "read_committed":
        raise SetupError("isolation.level must be read_committed, or aborted events are handled. Remove it.")
    group = config.get("group.id") or settings.service
    if not group:
        raise SetupError("neither group.id nor OUTFALL_SERVICE is set. Set one.")
    gate = Gate(settings, group)
    ours = {
        "group.id": gate.group,
        "isolation.level": "read_committed",
        "enable.auto.commit": True,
        "enable.auto.offset.store": False,
    }
    if gate.sandbox:
        # Its group is pinned, so this is only for new partitions. A release waits for its commits.
        ours |= {"auto.offset.reset": "earliest", "auto.commit.interval.ms": 200}
    return gate, {**config, **ours}


def subscribe(consumer: Consumer, gate: Gate, topics: Sequence[str], **callbacks: Any) -> None:
    consumer.subscribe(list(topics), **callbacks)
    for topic in topics:
        if not topic.startswith("^"):
            gate.watch(topic)


def put_back(consumer: Consumer, place: tuple[str, int], offset: int) -> None:
    try:
        consumer.seek(TopicPartition(*place, offset))
    except KafkaException:
        if any((held.topic, held.partition) == place for held in consumer.assignment()):
            raise


def report(error: KafkaError) -> None:
    if error.fatal() or error.code() in _FINAL:
        raise KafkaException(error)
    if error.code() != KafkaError._PARTITION_EOF:
        _log.warning("%s", error)


def require_plain(handler: Callable[..., object]) -> None:
    if inspect.iscoroutinefunction(handler):
        raise SetupError("the handler is async, and nothing would await it. Give a plain function.")


def require_done(result: object) -> None:
    """For a plain function that hands back a coroutine."""
    if result is not None and inspect.isawaitable(result):
        raise TypeError("the handler returned an awaitable, and nothing would await it")
