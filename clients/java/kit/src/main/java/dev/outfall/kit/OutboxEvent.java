package dev.outfall.kit;

import java.util.Map;

/**
 * An event to write with {@link Outbox#emit(java.sql.Connection, OutboxEvent)}.
 *
 * @param aggregateType the kind of entity, such as {@code account}, which chooses the topic
 * @param aggregateId the entity's id, which becomes the Kafka key. It may be null only if the event is not numbered.
 * @param type the event's type, such as {@code MoneyDeposited}
 * @param payload the payload as JSON text, or null for a tombstone
 * @param metadata the event's own metadata, or null. Its members win over those of the current context.
 * @param isNumbered whether the event gets its entity's next sequence number
 */
public record OutboxEvent(String aggregateType, String aggregateId, String type, String payload,
        Map<String, ?> metadata, boolean isNumbered) {
    /** Throws IllegalArgumentException if the aggregate type is null. */
    public OutboxEvent {
        if (aggregateType == null) {
            throw new IllegalArgumentException("the aggregate type is null. Name the kind of entity, such as account.");
        }
    }

    /** Creates a numbered event without metadata of its own. */
    public OutboxEvent(String aggregateType, String aggregateId, String type, String payload) {
        this(aggregateType, aggregateId, type, payload, null, true);
    }

    /** Returns a copy with this metadata. */
    public OutboxEvent withMetadata(Map<String, ?> members) {
        return new OutboxEvent(aggregateType, aggregateId, type, payload, members, isNumbered);
    }

    /** Returns a copy that gets no sequence number. */
    public OutboxEvent unnumbered() {
        return new OutboxEvent(aggregateType, aggregateId, type, payload, metadata, false);
    }

    /** Omits the id, the payload and the metadata, so that the event can be logged. */
    @Override
    public String toString() {
        return "OutboxEvent[aggregateType=" + aggregateType + ", type=" + type + "]";
    }
}
