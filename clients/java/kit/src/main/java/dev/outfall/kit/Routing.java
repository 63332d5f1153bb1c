package dev.outfall.kit;

import io.opentelemetry.api.baggage.Baggage;
import io.opentelemetry.context.Context;
import io.opentelemetry.context.Scope;
import java.nio.charset.StandardCharsets;
import java.sql.Connection;
import java.sql.SQLException;
import java.util.HashMap;
import java.util.Map;
import java.util.Optional;
import javax.sql.DataSource;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.Headers;
import org.apache.kafka.common.header.internals.RecordHeaders;

/**
 * Passes a routing key and a trace on: from a consumed record into the current OpenTelemetry context, and from there
 * into a transaction or another Kafka record.
 */
public final class Routing {
    private Routing() {}

    /**
     * Makes the record's baggage and trace context current, until the scope is closed. {@link ConsumerSpan#run} does
     * the same, and also records a span.
     */
    public static Scope scope(ConsumerRecord<?, ?> record) {
        return contextOf(record).makeCurrent();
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
     * Attaches the current baggage and trace context to the outbox events that this transaction writes from here on.
     *
     * @throws SQLException if the query fails, or the connection is in auto-commit mode
     */
    public static void setBaggage(Connection connection) throws SQLException {
        TransactionContext.current().replace(connection);
    }

    /**
     * Wraps a data source, so that each read-write transaction gets the context that is current at its first statement.
     * Give the result to an ORM, and the outbox rows that it inserts carry the routing key and the trace. A Spring Boot
     * application with the starter does not need this.
     */
    public static DataSource tagging(DataSource source) {
        return Proxies.proxy(DataSource.class, (self, method, arguments) -> {
            Object result = Proxies.forward(source, method, arguments);
            return result instanceof Connection connection ? TaggingConnection.wrap(connection) : result;
        });
    }

    /**
     * Returns a copy of the record with the current routing key and trace context added, or the record itself if there
     * is nothing to add.
     *
     * <p>If there is a current routing key and the record has none, the copy gains a {@code routing-key} header, and
     * one {@code baggage} header that merges the current baggage with its own. If there is a current span and the
     * record has no {@code traceparent}, the copy gains that span's {@code traceparent} and {@code tracestate}.
     */
    public static <K, V> ProducerRecord<K, V> stamp(ProducerRecord<K, V> record) {
        return stampTrace(stampRoutingKey(record));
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

    /** Returns the current context with the record's baggage and trace context added. */
    static Context contextOf(ConsumerRecord<?, ?> record) {
        Context withBaggage = RecordBaggage.of(record.headers()).addTo(Context.current());
        return TraceHeaders.read(withBaggage, record.headers());
    }

    private static <K, V> ProducerRecord<K, V> stampRoutingKey(ProducerRecord<K, V> record) {
        Map<String, String> members = currentMembers();
        Map<String, String> own = BaggageHeaders.read(record.headers());
        String key = BaggageHeaders.routingKeyOf(members);
        if (key == null || BaggageHeaders.routingKeyOf(own) != null) {
            return record;
        }
        members.putAll(own);
        ProducerRecord<K, V> copy = copyWithout(record, BaggageHeaders.BAGGAGE);
        copy.headers().add(BaggageHeaders.ROUTING_KEY, key.getBytes(StandardCharsets.UTF_8));
        copy.headers().add(BaggageHeaders.BAGGAGE, BaggageHeaders.write(members).getBytes(StandardCharsets.UTF_8));
        return copy;
    }

    private static <K, V> ProducerRecord<K, V> stampTrace(ProducerRecord<K, V> record) {
        Map<String, String> trace = TraceHeaders.current();
        if (trace.isEmpty() || TraceHeaders.hasTraceparent(record.headers())) {
            return record;
        }
        // A tracestate that the record already has belongs to another trace.
        ProducerRecord<K, V> copy = copyWithout(record, TraceHeaders.TRACESTATE);
        trace.forEach((name, value) -> copy.headers().add(name, value.getBytes(StandardCharsets.UTF_8)));
        return copy;
    }

    private static <K, V> ProducerRecord<K, V> copyWithout(ProducerRecord<K, V> record, String headerName) {
        Headers headers = new RecordHeaders();
        for (Header header : record.headers()) {
            if (!BaggageHeaders.hasName(header, headerName)) {
                headers.add(header);
            }
        }
        return new ProducerRecord<>(
                record.topic(), record.partition(), record.timestamp(), record.key(), record.value(), headers);
    }

    private static Map<String, String> currentMembers() {
        Map<String, String> members = new HashMap<>();
        Baggage.current().forEach((name, entry) -> members.put(name, entry.getValue()));
        return members;
    }
}
