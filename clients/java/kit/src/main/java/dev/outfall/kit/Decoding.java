package dev.outfall.kit;

import java.sql.Connection;
import java.util.Map;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.header.Headers;
import org.apache.kafka.common.header.internals.RecordHeaders;
import org.apache.kafka.common.serialization.Deserializer;

/**
 * One worker's deserializers, in front of the handler. Records travel and are parked as bytes, so one that cannot
 * be read fails like any other, and only in the version that owns it.
 */
final class Decoding<K, V> implements Processor.TransactionalHandler<byte[], byte[]>, AutoCloseable {
    private final Deserializer<K> keys;
    private final Deserializer<V> values;
    private final Processor.TransactionalHandler<K, V> handler;

    Decoding(Map<String, Object> config, Processor.TransactionalHandler<K, V> handler) {
        keys = make(config, "key.deserializer");
        values = make(config, "value.deserializer");
        this.handler = handler;
    }

    @Override
    public void handle(ConsumerRecord<byte[], byte[]> raw, Connection connection) throws Exception {
        // A deserializer or a handler may change them, and the next attempt needs them whole.
        Headers headers = new RecordHeaders(raw.headers().toArray());
        K key = raw.key() == null ? null : keys.deserialize(raw.topic(), headers, raw.key());
        V value = raw.value() == null ? null : values.deserialize(raw.topic(), headers, raw.value());
        handler.handle(new ConsumerRecord<>(raw.topic(), raw.partition(), raw.offset(), raw.timestamp(), raw.timestampType(),
                raw.serializedKeySize(), raw.serializedValueSize(), key, value, headers, raw.leaderEpoch()), connection);
    }

    @Override
    public void close() {
        keys.close();
        values.close();
    }

    @SuppressWarnings("unchecked")
    private static <T> Deserializer<T> make(Map<String, Object> config, String name) {
        try {
            Class<?> type = config.get(name) instanceof Class<?> given ? given
                    : Class.forName(String.valueOf(config.get(name)).strip(), true, Thread.currentThread().getContextClassLoader());
            Deserializer<T> deserializer = (Deserializer<T>) type.getConstructor().newInstance();
            deserializer.configure(config, name.startsWith("key"));
            return deserializer;
        } catch (ReflectiveOperationException | ClassCastException unusable) {
            throw new SetupException(name + " must name a Deserializer with a public constructor: " + unusable);
        }
    }
}
