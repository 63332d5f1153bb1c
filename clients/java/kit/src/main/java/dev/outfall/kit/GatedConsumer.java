package dev.outfall.kit;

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
 * A Kafka consumer that handles only the records that this version owns, at least once each. The handler runs in a
 * {@link ConsumerSpan}. This class does not drop duplicates. Use {@link Processor} for that.
 *
 * <p>Kafka commits the consumer's position automatically, but only during a poll or at the close. By then every earlier
 * record has been handled or skipped, because this class seeks back to the first unhandled record when a handler fails.
 */
public final class GatedConsumer<K, V> implements AutoCloseable {
    private static final Duration POLL_TIMEOUT = Duration.ofSeconds(1);

    private final Gate gate;
    private final Consumer<K, V> inner;
    private final ConsumerFilter<K, V> filter;
    private volatile boolean isStopping;

    /** The application's code for one record. */
    @FunctionalInterface
    public interface Handler<K, V, E extends Exception> {
        /** Handles the record. If this throws, the record is delivered again. */
        void handle(ConsumerRecord<K, V> record) throws E;
    }

    /**
     * Subscribes to the topics. Pass the baseline's config in every version. The environment variables of {@link
     * Settings#fromEnv} select the version.
     */
    public GatedConsumer(Map<?, ?> config, Collection<String> topics) {
        this(config, topics, Settings.fromEnv());
    }

    /** Subscribes to the topics as the version that the settings name. Pass the baseline's config. */
    public GatedConsumer(Map<?, ?> config, Collection<String> topics, Settings settings) {
        Map<String, Object> copy = validatedCopy(config);
        gate = new Gate(settings, Objects.toString(copy.get("group.id"), null));
        copy.putAll(gate.overrides(Objects.toString(copy.get("client.id"), null)));
        copy.put("enable.auto.commit", "true");
        try {
            inner = new KafkaConsumer<>(copy);
            inner.subscribe(topics);
        } catch (RuntimeException error) {
            gate.close();
            throw error;
        }
        filter = new ConsumerFilter<>(inner, gate, false);
    }

    /** Returns a mutable copy of the config, after checking that it reads only committed records. */
    static Map<String, Object> validatedCopy(Map<?, ?> config) {
        Map<String, Object> copy = new HashMap<>();
        config.forEach((name, value) -> copy.put(name.toString(), value));
        String isolationLevel = copy.getOrDefault("isolation.level", "read_committed").toString();
        if (!isolationLevel.strip().equalsIgnoreCase("read_committed")) {
            throw new SetupException(
                    "isolation.level must be read_committed, or aborted events are handled. Remove it.");
        }
        return copy;
    }

    /**
     * Adds a gate to a consumer that your own loop or a framework polls.
     *
     * <p>Create the consumer with the settings from {@link Gate#overrides(String)}. The wrapper's polls return only
     * this version's records, and it commits the offsets of the records that it skips. Handle each record in
     * {@link ConsumerSpan#run}.
     */
    @SuppressWarnings("unchecked")
    public static <K, V> Consumer<K, V> wrap(Consumer<K, V> consumer, Gate gate) {
        return gate.passesAll() ? consumer : Proxies.proxy(Consumer.class, new ConsumerFilter<>(consumer, gate, true));
    }

    /** Returns the gate, which knows this version's group and sandbox. */
    public Gate gate() {
        return gate;
    }

    /** Returns the underlying consumer, for metadata and metrics. Records that you poll from it bypass the gate. */
    public Consumer<K, V> inner() {
        return inner;
    }

    /** Handles records until the handler throws, {@link #stop} is called, or this sandbox has been released. */
    public <E extends Exception> void run(Handler<K, V, E> handler) throws E {
        while (!isStopping && !gate.hasEnded()) {
            poll(POLL_TIMEOUT, handler);
        }
    }

    /** Makes {@link #run} return after the current record. Safe to call from any thread. */
    public void stop() {
        isStopping = true;
    }

    /** Polls once and handles the records. If the handler throws, the next poll delivers the same record again. */
    public <E extends Exception> void poll(Duration timeout, Handler<K, V, E> handler) throws E {
        ConsumerRecords<K, V> records = filter.fetch(timeout);
        // For each partition with unhandled records, the offset of the first one.
        Map<TopicPartition, Long> resumeOffsets = new HashMap<>();
        for (TopicPartition partition : records.partitions()) {
            List<ConsumerRecord<K, V>> polled = records.records(partition);
            if (!polled.isEmpty()) {
                resumeOffsets.put(partition, polled.get(0).offset());
            }
        }
        try {
            for (TopicPartition partition : records.partitions()) {
                deliver(partition, records.records(partition), handler, resumeOffsets);
            }
        } finally {
            resumeOffsets.forEach(inner::seek);
        }
    }

    /** Handles one partition's records, and updates its entry in {@code resumeOffsets} however it ends. */
    private <E extends Exception> void deliver(
            TopicPartition partition,
            List<ConsumerRecord<K, V>> records,
            Handler<K, V, E> handler,
            Map<TopicPartition, Long> resumeOffsets) throws E {
        int index = 0;
        try {
            for (; index < records.size() && !isStopping; index++) {
                ConsumerRecord<K, V> record = records.get(index);
                RecordBaggage baggage = RecordBaggage.of(record.headers());
                Gate.Decision decision = filter.decide(partition, record.offset(), baggage);
                if (decision == Gate.Decision.WAIT) {
                    filter.deferFrom(partition, record.offset());
                    return;
                } else if (decision == Gate.Decision.PROCESS) {
                    ConsumerSpan.run(record, gate.group(), handler);
                }
            }
        } finally {
            if (index < records.size()) {
                resumeOffsets.put(partition, records.get(index).offset());
            } else {
                resumeOffsets.remove(partition);
            }
        }
    }

    /** Commits the offsets, and leaves the group. */
    @Override
    public void close() {
        gate.close();
        inner.close();
    }
}
