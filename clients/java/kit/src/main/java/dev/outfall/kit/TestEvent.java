package dev.outfall.kit;

import java.nio.charset.StandardCharsets;
import java.sql.Connection;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.UUID;
import org.apache.kafka.clients.consumer.ConsumerRecord;

/**
 * Builds an event for a test, and runs a handler on it without Kafka.
 *
 * <pre>TestEvent.of("ana", "{}").type("Opened").sequence(1).routingKey("k7").run(accounts::handle);</pre>
 */
public final class TestEvent<K, V> {
    private final K key;
    private final V value;
    private final Map<String, String> headers = new LinkedHashMap<>();
    private String topic = "test";

    private TestEvent(K key, V value) {
        this.key = key;
        this.value = value;
    }

    /** Starts an event with this Kafka key, this payload and a random id. */
    public static <K, V> TestEvent<K, V> of(K key, V value) {
        return new TestEvent<>(key, value).id(UUID.randomUUID().toString());
    }

    /** Sets the topic. The default is {@code test}. */
    public TestEvent<K, V> topic(String topic) {
        this.topic = topic;
        return this;
    }

    /** Sets the event's id. */
    public TestEvent<K, V> id(String id) {
        return header("id", id);
    }

    /** Sets the event's type. */
    public TestEvent<K, V> type(String type) {
        return header("type", type);
    }

    /** Sets the event's number among the events of its entity. */
    public TestEvent<K, V> sequence(long sequence) {
        return header("sequence", Long.toString(sequence));
    }

    /** Sets the routing key. */
    public TestEvent<K, V> routingKey(String routingKey) {
        return header(BaggageHeaders.ROUTING_KEY, routingKey);
    }

    /** Sets any header, such as {@code traceparent} or {@code baggage}. A null value removes the header. */
    public TestEvent<K, V> header(String name, String text) {
        headers.compute(name, (unused, old) -> text);
        return this;
    }

    /** Returns the event as a record at offset 0 of partition 0. */
    public ConsumerRecord<K, V> record() {
        ConsumerRecord<K, V> record = new ConsumerRecord<>(topic, 0, 0, key, value);
        headers.forEach((name, text) -> record.headers().add(name, text.getBytes(StandardCharsets.UTF_8)));
        return record;
    }

    /** Calls the handler as a consumer would, with the event's routing key and trace current. */
    public <E extends Exception> void run(GatedConsumer.Handler<K, V, E> handler) throws E {
        ConsumerSpan.run(record(), null, handler);
    }

    /**
     * Like {@link #run}, and also gives the event's context to the connection's transaction, as {@link Processor#runIn}
     * does. The inbox is not used. The test commits or rolls back.
     */
    public void runIn(Connection connection, Processor.TransactionalHandler<K, V> handler) throws Exception {
        run(record -> {
            TransactionContext.current().applyIfSupported(connection);
            handler.handle(record, connection);
        });
    }
}
