package dev.outfall.kit;

import io.opentelemetry.api.baggage.Baggage;
import io.opentelemetry.context.Scope;
import java.nio.charset.StandardCharsets;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.SQLException;
import java.util.HashMap;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.Headers;
import org.apache.kafka.common.header.internals.RecordHeaders;

/**
 * Passes a routing key on: from a consumed record into the current OpenTelemetry baggage, and from there into an outbox
 * or another Kafka record.
 */
public final class Routing {
    private Routing() {}

    /** Makes the record's baggage the current baggage, until the scope is closed. */
    public static Scope scope(ConsumerRecord<?, ?> record) {
        return RecordBaggage.of(record.headers()).scope();
    }

    /** Returns the routing key in the current baggage. In a handler, that is the record's routing key. */
    public static Optional<String> key() {
        return Optional.ofNullable(BaggageHeaders.routingKeyOf(currentMembers()));
    }

    /**
     * Returns the current baggage as a W3C {@code baggage} header. The SQL function {@code outfall.set_baggage()} takes
     * the same format.
     */
    public static Optional<String> baggageHeader() {
        return Optional.ofNullable(BaggageHeaders.write(currentMembers()));
    }

    /**
     * Attaches the current baggage to the outbox events that this transaction writes from here on.
     *
     * @throws SQLException if the query fails, or the connection is in auto-commit mode
     */
    public static void setBaggage(Connection connection) throws SQLException {
        if (connection.getAutoCommit()) {
            throw new SQLException("the baggage would be gone before the next statement. Open a transaction first.");
        }
        try (PreparedStatement statement = connection.prepareStatement("SELECT outfall.set_baggage(?)")) {
            statement.setString(1, baggageHeader().orElse(null));
            statement.execute();
        }
    }

    /**
     * Returns a copy of the record with the current routing key and baggage added.
     *
     * <p>The record itself is returned if there is no current routing key, or if it already has one. Otherwise the copy
     * gains a {@code routing-key} header, and one {@code baggage} header that merges the current baggage with its own.
     */
    public static <K, V> ProducerRecord<K, V> stamp(ProducerRecord<K, V> record) {
        Map<String, String> members = currentMembers();
        Map<String, String> own = BaggageHeaders.read(record.headers());
        String key = BaggageHeaders.routingKeyOf(members);
        if (key == null || BaggageHeaders.routingKeyOf(own) != null) {
            return record;
        }
        members.putAll(own);
        Headers headers = new RecordHeaders();
        for (Header header : record.headers()) {
            if (!BaggageHeaders.hasName(header, BaggageHeaders.BAGGAGE)) {
                headers.add(header);
            }
        }
        headers.add(BaggageHeaders.ROUTING_KEY, key.getBytes(StandardCharsets.UTF_8));
        headers.add(BaggageHeaders.BAGGAGE, BaggageHeaders.write(members).getBytes(StandardCharsets.UTF_8));
        return new ProducerRecord<>(
                record.topic(), record.partition(), record.timestamp(), record.key(), record.value(), headers);
    }

    /** Wraps a producer, so that it calls {@link #stamp} on each record that it sends. */
    @SuppressWarnings("unchecked")
    public static <K, V> Producer<K, V> stamping(Producer<K, V> producer) {
        return Proxies.proxy(Producer.class, (self, method, arguments) -> {
            if (method.getName().equals("send")) {
                arguments[0] = stamp((ProducerRecord<?, ?>) arguments[0]);
            }
            return Proxies.forward(producer, method, arguments);
        });
    }

    private static Map<String, String> currentMembers() {
        Map<String, String> members = new HashMap<>();
        Baggage.current().forEach((name, entry) -> members.put(name, entry.getValue()));
        return members;
    }
}
