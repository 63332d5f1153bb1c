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
import java.util.stream.Stream;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.header.Headers;
import org.apache.kafka.common.header.internals.RecordHeaders;

/** Carries a routing key on: from a record into OpenTelemetry's baggage, and from there into Kafka or an outbox. */
public final class Routing {
    private Routing() {}

    /** Makes the record's baggage the active one, until the scope is closed. */
    public static Scope scope(ConsumerRecord<?, ?> record) {
        return Tag.of(record.headers()).scope();
    }

    /** The routing key in the active baggage. */
    public static Optional<String> key() {
        return Optional.ofNullable(Members.keyOf(active()));
    }

    /** The active baggage as a W3C header, which is also what outfall.set_baggage() takes. */
    public static Optional<String> baggageHeader() {
        return Optional.ofNullable(Members.write(active()));
    }

    /** Has the outbox rows of the current transaction carry the active baggage. */
    public static void setBaggage(Connection connection) throws SQLException {
        if (connection.getAutoCommit()) {
            throw new SQLException("the baggage would be gone before the next statement. Open a transaction first.");
        }
        try (PreparedStatement statement = connection.prepareStatement("SELECT outfall.set_baggage(?)")) {
            statement.setString(1, baggageHeader().orElse(null));
            statement.execute();
        }
    }

    /** The record with the routing key of the active baggage, unless it has one of its own. */
    public static <K, V> ProducerRecord<K, V> stamp(ProducerRecord<K, V> record) {
        Map<String, String> members = active();
        Map<String, String> own = Members.read(record.headers());
        String key = Members.keyOf(members);
        if (key == null || Members.keyOf(own) != null) {
            return record;
        }
        members.putAll(own);
        Headers headers = new RecordHeaders(Stream.of(record.headers().toArray()).filter(header -> !Members.is(header, Members.BAGGAGE)).toList());
        headers.add(Members.ROUTING_KEY, key.getBytes(StandardCharsets.UTF_8));
        headers.add(Members.BAGGAGE, Members.write(members).getBytes(StandardCharsets.UTF_8));
        return new ProducerRecord<>(record.topic(), record.partition(), record.timestamp(), record.key(), record.value(), headers);
    }

    /** A producer that stamps each record. */
    @SuppressWarnings("unchecked")
    public static <K, V> Producer<K, V> stamping(Producer<K, V> producer) {
        return Calls.proxy(Producer.class, (self, method, arguments) -> {
            if (method.getName().equals("send")) {
                arguments[0] = stamp((ProducerRecord<?, ?>) arguments[0]);
            }
            return Calls.forward(producer, method, arguments);
        });
    }

    private static Map<String, String> active() {
        Map<String, String> members = new HashMap<>();
        Baggage.current().forEach((name, entry) -> members.put(name, entry.getValue()));
        return members;
    }
}
