package dev.outfall.kit;

import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.function.BiConsumer;
import java.util.stream.Stream;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.errors.RecordTooLargeException;
import org.apache.kafka.common.errors.RetriableException;
import org.apache.kafka.common.header.Headers;
import org.apache.kafka.common.header.internals.RecordHeaders;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** The dead-letter topic. It tells the world; the row in Postgres is what holds the entity and runs again. */
final class Letters implements AutoCloseable {
    private static final int MAX_CAUSE_CHARS = 1000;
    private static final String PREFIX = "dead-letter-";
    private static final String SHARED = "(bootstrap|client\\.(id|dns)|security|sasl|ssl|config\\.providers).*";

    private final Producer<byte[], byte[]> producer;
    private final String topic;

    /** The config is the consumer's, of which it takes the brokers and the login. */
    Letters(Map<String, Object> consumer, String topic) {
        Map<String, Object> config = new HashMap<>(consumer);
        config.keySet().removeIf(name -> !name.matches(SHARED));
        config.putAll(Map.of("acks", "all", "enable.idempotence", "false", "linger.ms", "0", "max.block.ms", "15000",
                "request.timeout.ms", "15000", "delivery.timeout.ms", "30000", "max.request.size", "33554432"));
        this.topic = topic;
        producer = new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer());
        try {
            producer.partitionsFor(topic);
        } catch (KafkaException refused) {
            close();
            throw new SetupException(refusal(refused));
        }
    }

    /** Text that Postgres and a header can hold. */
    static String causeOf(String text) {
        int[] points = text.codePoints().limit(MAX_CAUSE_CHARS).map(point -> point == 0 ? 0xfffd : point).toArray();
        return new String(points, 0, points.length);
    }

    static Headers headersFor(ConsumerRecord<?, ?> record, String service, String sandbox, int attempts, String cause) {
        Headers headers = new RecordHeaders();
        Stream.of(record.headers().toArray()).filter(header -> !header.key().startsWith(PREFIX)).forEach(headers::add);
        BiConsumer<String, Object> add = (name, value) -> headers.add(PREFIX + name, value.toString().getBytes(StandardCharsets.UTF_8));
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

    /** Throws a ProcessingException unless it is worth trying again. */
    void send(ConsumerRecord<byte[], byte[]> record, Headers headers) throws InterruptedException {
        Throwable refused = tryToSend(record.key(), record.value(), headers);
        if (refused instanceof RecordTooLargeException) {
            Headers marked = new RecordHeaders(headers.toArray()).add(PREFIX + "value-omitted", "true".getBytes(StandardCharsets.UTF_8));
            refused = tryToSend(record.key(), null, marked);
        }
        if (refused != null) {
            throw refused instanceof RetriableException passing ? passing : new ProcessingException(refusal(refused), null);
        }
    }

    private Throwable tryToSend(byte[] key, byte[] value, Headers headers) throws InterruptedException {
        try {
            producer.send(new ProducerRecord<>(topic, null, key, value, new RecordHeaders(headers.toArray()))).get();
            return null;
        } catch (ExecutionException failed) {
            return failed.getCause();
        }
    }

    private String refusal(Throwable error) {
        return "cannot write to the dead-letter topic \"" + topic + "\": " + error
                + " Create it, and grant what `outfall policy --consumer --dead-letter-topic` prints.";
    }

    @Override
    public void close() {
        producer.close(Duration.ZERO);
    }
}
