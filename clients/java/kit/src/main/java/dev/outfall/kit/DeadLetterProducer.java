package dev.outfall.kit;

import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.function.BiConsumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.errors.RecordTooLargeException;
import org.apache.kafka.common.errors.RetriableException;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.Headers;
import org.apache.kafka.common.header.internals.RecordHeaders;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Writes dead letters to the dead-letter topic.
 *
 * <p>The record on the topic is only for alerts and other readers. The row in {@code outfall.parked} is what blocks the
 * entity, and what a retry runs.
 */
final class DeadLetterProducer implements AutoCloseable {
    private static final int MAX_CAUSE_CHARS = 1000;
    private static final String HEADER_PREFIX = "dead-letter-";
    /** Matches the consumer's settings that the producer needs to reach the brokers and log in. */
    private static final String CONNECTION_SETTINGS =
            "(bootstrap|client\\.(id|dns)|security|sasl|ssl|config\\.providers).*";

    private final Producer<byte[], byte[]> producer;
    private final String topic;

    /** Connects with the brokers and credentials of the consumer's config, and checks that the topic exists. */
    DeadLetterProducer(Map<String, Object> consumer, String topic) {
        Map<String, Object> config = new HashMap<>(consumer);
        config.keySet().removeIf(name -> !name.matches(CONNECTION_SETTINGS));
        config.putAll(Map.of(
                "acks", "all",
                "enable.idempotence", "false",
                "linger.ms", "0",
                "max.block.ms", "15000",
                "request.timeout.ms", "15000",
                "delivery.timeout.ms", "30000",
                "max.request.size", "33554432"));
        this.topic = topic;
        producer = new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer());
        try {
            producer.partitionsFor(topic);
        } catch (KafkaException failure) {
            close();
            throw new SetupException(topicError(failure));
        }
    }

    /** Shortens an error's text to fit in a header, and replaces NUL, which Postgres cannot store. */
    static String sanitizeCause(String text) {
        int[] codePoints = text.codePoints().limit(MAX_CAUSE_CHARS).map(point -> point == 0 ? 0xfffd : point).toArray();
        return new String(codePoints, 0, codePoints.length);
    }

    /** Returns the record's headers and the {@code dead-letter-*} headers, which replace any that it already had. */
    static Headers deadLetterHeaders(
            ConsumerRecord<?, ?> record, String service, String sandbox, int attempts, String cause) {
        Headers headers = new RecordHeaders();
        for (Header header : record.headers()) {
            if (!header.key().startsWith(HEADER_PREFIX)) {
                headers.add(header);
            }
        }
        BiConsumer<String, Object> add =
                (name, value) -> headers.add(HEADER_PREFIX + name, value.toString().getBytes(StandardCharsets.UTF_8));
        add.accept("service", service);
        if (sandbox != null) {
            add.accept("sandbox", sandbox);
        }
        add.accept("topic", record.topic());
        add.accept("partition", record.partition());
        add.accept("offset", record.offset());
        add.accept("timestamp", record.timestamp());
        add.accept("attempts", attempts);
        add.accept("error", cause);
        return headers;
    }

    /**
     * Sends the dead letter and waits for the broker. A record that is too large is sent again without its value.
     * Throws a RetriableException if a retry may succeed, and a ProcessingException otherwise.
     */
    void send(ConsumerRecord<byte[], byte[]> record, Headers headers) throws InterruptedException {
        Throwable failure = tryToSend(record.key(), record.value(), headers);
        if (failure instanceof RecordTooLargeException) {
            Headers marked = new RecordHeaders(headers.toArray());
            marked.add(HEADER_PREFIX + "value-omitted", "true".getBytes(StandardCharsets.UTF_8));
            failure = tryToSend(record.key(), null, marked);
        }
        if (failure instanceof RetriableException retriable) {
            throw retriable;
        } else if (failure != null) {
            throw new ProcessingException(topicError(failure), null);
        }
    }

    /** Returns the reason why the record was not written, or null if it was. */
    private Throwable tryToSend(byte[] key, byte[] value, Headers headers) throws InterruptedException {
        try {
            producer.send(new ProducerRecord<>(topic, null, key, value, new RecordHeaders(headers.toArray()))).get();
            return null;
        } catch (ExecutionException failed) {
            return failed.getCause();
        }
    }

    private String topicError(Throwable error) {
        return "cannot write to the dead-letter topic \"" + topic + "\": " + error
                + " Create it, and grant what `outfall policy --consumer --dead-letter-topic` prints.";
    }

    @Override
    public void close() {
        producer.close(Duration.ZERO);
    }
}
