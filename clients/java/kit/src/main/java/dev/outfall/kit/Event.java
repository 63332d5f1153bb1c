package dev.outfall.kit;

import java.nio.ByteBuffer;
import java.nio.charset.CharacterCodingException;
import java.nio.charset.StandardCharsets;
import java.util.Optional;
import java.util.regex.Pattern;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.header.Header;

/**
 * Reads the headers that Outfall gives a record, as in {@code Event.of(record).type()}. A header that is absent or
 * malformed gives an empty result.
 */
public final class Event<K, V> {
    /** The sequence guard in {@code sql/008_inbox.sql} accepts the same numbers. */
    private static final Pattern SEQUENCE = Pattern.compile("[0-9]{1,18}");

    private final ConsumerRecord<K, V> record;

    private Event(ConsumerRecord<K, V> record) {
        this.record = record;
    }

    /** Returns the event that the record holds. */
    public static <K, V> Event<K, V> of(ConsumerRecord<K, V> record) {
        return new Event<>(record);
    }

    /** Returns the Kafka key, which names the event's entity. */
    public K key() {
        return record.key();
    }

    /** Returns the payload, or null for a tombstone. */
    public V value() {
        return record.value();
    }

    /** Returns the event's id, which is the same for the event and its duplicates. */
    public Optional<String> id() {
        return text("id");
    }

    /** Returns the event's type, such as {@code MoneyDeposited}. */
    public Optional<String> type() {
        return text("type");
    }

    /** Returns the event's number among the events of its entity. */
    public Optional<Long> sequence() {
        return text("sequence").filter(SEQUENCE.asMatchPredicate()).map(Long::valueOf);
    }

    /** Returns the routing key, which decides whether a sandbox owns the event. */
    public Optional<String> routingKey() {
        return Optional.ofNullable(RecordBaggage.of(record.headers()).key());
    }

    private Optional<String> text(String name) {
        Header header = record.headers().lastHeader(name);
        if (header == null || header.value() == null || header.value().length == 0) {
            return Optional.empty();
        }
        try {
            return Optional.of(StandardCharsets.UTF_8.newDecoder().decode(ByteBuffer.wrap(header.value())).toString());
        } catch (CharacterCodingException notUtf8) {
            return Optional.empty();
        }
    }
}
