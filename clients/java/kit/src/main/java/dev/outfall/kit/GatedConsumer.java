package dev.outfall.kit;

import io.opentelemetry.context.Scope;
import java.time.Duration;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;

/**
 * A consumer that hands its handler only the records of its own version, with their baggage active.
 *
 * <p>It commits the consumer's position, which Kafka does only within a poll or at the close. By then each
 * record before it has been handled or skipped, since the rest of a poll is put back when a handler fails.
 */
public final class GatedConsumer<K, V> implements AutoCloseable {
    private static final Duration POLL = Duration.ofSeconds(1);

    private final Gate gate;
    private final Consumer<K, V> inner;
    private final Sieve<K, V> sieve;
    private volatile boolean isStopping;

    /** Deals with one record. */
    @FunctionalInterface
    public interface Handler<K, V, E extends Exception> {
        /** If it throws, the record comes again at the next poll. */
        void handle(ConsumerRecord<K, V> record) throws E;
    }

    /** The config is the baseline's, and the environment says which version this is. */
    public GatedConsumer(Map<?, ?> config, Collection<String> topics) {
        this(config, topics, Settings.fromEnv());
    }

    /** The config is the baseline's, and the settings say which version this is. */
    public GatedConsumer(Map<?, ?> config, Collection<String> topics, Settings settings) {
        Map<String, Object> all = checked(config);
        gate = new Gate(settings, Objects.toString(all.get("group.id"), null));
        all.putAll(gate.overrides());
        all.put("enable.auto.commit", "true");
        try {
            inner = new KafkaConsumer<>(all);
            inner.subscribe(topics);
        } catch (RuntimeException refused) {
            gate.close();
            throw refused;
        }
        sieve = new Sieve<>(inner, gate, false);
    }

    /** A copy that may be changed. */
    static Map<String, Object> checked(Map<?, ?> config) {
        Map<String, Object> all = new HashMap<>();
        config.forEach((name, value) -> all.put(name.toString(), value));
        if (!all.getOrDefault("isolation.level", "read_committed").toString().strip().equalsIgnoreCase("read_committed")) {
            throw new SetupException("isolation.level must be read_committed, or aborted events are handled. Remove it.");
        }
        return all;
    }

    /**
     * For a poll loop of your own, or a framework's. The consumer must have been made with {@link Gate#overrides}.
     * Its polls then give only this version's records, and skipped ones are committed. Open {@link Routing#scope}
     * around each.
     */
    @SuppressWarnings("unchecked")
    public static <K, V> Consumer<K, V> wrap(Consumer<K, V> consumer, Gate gate) {
        return gate.passesAll() ? consumer : Calls.proxy(Consumer.class, new Sieve<>(consumer, gate, true));
    }

    /** Which version this is. */
    public Gate gate() {
        return gate;
    }

    /** For metadata and metrics. Do not poll it. */
    public Consumer<K, V> inner() {
        return inner;
    }

    /** Handles records until one fails, {@link #stop} is called, or this sandbox has been released. */
    public <E extends Exception> void run(Handler<K, V, E> handler) throws E {
        while (!isStopping && !gate.hasEnded()) {
            poll(POLL, handler);
        }
    }

    /** May be called from any thread. */
    public void stop() {
        isStopping = true;
    }

    /** Handles what has arrived. */
    public <E extends Exception> void poll(Duration timeout, Handler<K, V, E> handler) throws E {
        ConsumerRecords<K, V> records = sieve.fetch(timeout);
        // For each partition that is not finished, the offset to go on from.
        Map<TopicPartition, Long> rest = new HashMap<>();
        records.partitions().forEach(partition -> records.records(partition).stream().limit(1).forEach(first -> rest.put(partition, first.offset())));
        try {
            for (TopicPartition partition : records.partitions()) {
                deliver(partition, records.records(partition), handler, rest);
            }
        } finally {
            rest.forEach(inner::seek);
        }
    }

    private <E extends Exception> void deliver(
            TopicPartition partition, List<ConsumerRecord<K, V>> records, Handler<K, V, E> handler, Map<TopicPartition, Long> rest) throws E {
        int at = 0;
        try {
            for (; at < records.size() && !isStopping; at++) {
                ConsumerRecord<K, V> record = records.get(at);
                Tag tag = Tag.of(record.headers());
                Gate.Decision decision = sieve.decide(partition, record.offset(), tag);
                if (decision == Gate.Decision.WAIT) {
                    sieve.putBack(partition, record.offset());
                    return;
                } else if (decision == Gate.Decision.PROCESS) {
                    Scope scope = tag.scope();
                    try (scope) {
                        handler.handle(record);
                    }
                }
            }
        } finally {
            if (at < records.size()) {
                rest.put(partition, records.get(at).offset());
            } else {
                rest.remove(partition);
            }
        }
    }

    /** Commits, and leaves the group. */
    @Override
    public void close() {
        gate.close();
        inner.close();
    }
}
