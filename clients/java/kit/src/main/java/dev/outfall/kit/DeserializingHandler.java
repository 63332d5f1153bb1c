package dev.outfall.kit;

import java.sql.Connection;
import java.util.Map;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.header.Headers;
import org.apache.kafka.common.header.internals.RecordHeaders;
import org.apache.kafka.common.serialization.Deserializer;

/**
 * Deserializes a record, and passes it to the application's handler. Each worker has its own instance.
 *
 * <p>Records are queued and parked as bytes. A record that cannot be deserialized therefore counts as a failed attempt,
 * and only in the version that owns it.
 */
final class DeserializingHandler<K, V> implements Processor.TransactionalHandler<byte[], byte[]>, AutoCloseable {
    private final Deserializer<K> keyDeserializer;
    private final Deserializer<V> valueDeserializer;
    private final Processor.TransactionalHandler<K, V> handler;

    DeserializingHandler(Map<String, Object> config, Processor.TransactionalHandler<K, V> handler) {
        keyDeserializer = createDeserializer(config, "key.deserializer");
        valueDeserializer = createDeserializer(config, "value.deserializer");
        this.handler = handler;
    }

    @Override
    public void handle(ConsumerRecord<byte[], byte[]> raw, Connection connection) throws Exception {
        // Copy the headers, because a deserializer or the handler may change them before the next attempt.
        Headers headers = new RecordHeaders(raw.headers().toArray());
        K key = raw.key() == null ? null : keyDeserializer.deserialize(raw.topic(), headers, raw.key());
        V value = raw.value() == null ? null : valueDeserializer.deserialize(raw.topic(), headers, raw.value());
        ConsumerRecord<K, V> record = new ConsumerRecord<>(
                raw.topic(), raw.partition(), raw.offset(), raw.timestamp(), raw.timestampType(),
                raw.serializedKeySize(), raw.serializedValueSize(), key, value, headers, raw.leaderEpoch());
        handler.handle(record, connection);
    }

    @Override
    public void close() {
        keyDeserializer.close();
        valueDeserializer.close();
    }

    @SuppressWarnings("unchecked")
    private static <T> Deserializer<T> createDeserializer(Map<String, Object> config, String name) {
        try {
            Object setting = config.get(name);
            ClassLoader loader = Thread.currentThread().getContextClassLoader();
            Class<?> type = setting instanceof Class<?> given
                    ? given
                    : Class.forName(String.valueOf(setting).strip(), true, loader);
            Deserializer<T> deserializer = (Deserializer<T>) type.getConstructor().newInstance();
            deserializer.configure(config, name.startsWith("key"));
            return deserializer;
        } catch (ReflectiveOperationException | ClassCastException error) {
            throw new SetupException(name + " must name a Deserializer with a public constructor: " + error);
        }
    }
}
