package dev.outfall.kit;

import java.lang.reflect.InvocationHandler;
import java.lang.reflect.Method;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Stream;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.RecordDeserializationException;
import org.apache.kafka.common.errors.RetriableException;
import org.slf4j.LoggerFactory;

/**
 * Wraps a consumer, and removes from each poll the records that this version does not own.
 *
 * <p>If a record's owner is not known yet, the filter seeks back to the record and pauses its partition. The consumer's
 * position therefore never passes a record that was neither returned nor skipped.
 *
 * <p>A caller that commits the offsets of the records it receives would never commit the skipped ones. The filter
 * therefore commits the position itself, once the caller has committed every record that it received.
 */
final class ConsumerFilter<K, V> implements InvocationHandler {
    /** The longest poll while a partition is paused, so that the partition resumes promptly. */
    private static final Duration TICK = Duration.ofMillis(20);
    private static final Duration LONGEST_POLL = Duration.ofMillis(200);
    private static final Duration COMMIT_INTERVAL = Duration.ofMillis(1000);
    /** {@code ConsumerRecords.nextOffsets}, or null before kafka-clients 4. */
    private static final Method NEXT_OFFSETS = Stream.of(ConsumerRecords.class.getMethods())
            .filter(method -> method.getName().equals("nextOffsets"))
            .findAny()
            .orElse(null);

    private final Consumer<K, V> inner;
    private final Gate gate;
    /** False if the consumer commits its position automatically, which includes the skipped records. */
    private final boolean commitsSkipped;
    /** The offset of the record that each partition paused by this filter is waiting on. */
    private final Map<TopicPartition, Long> waiting = new HashMap<>();
    private final Set<TopicPartition> pausedByCaller = new HashSet<>();
    /** For each partition, the offset after the last record that a poll returned. */
    private final Map<TopicPartition, Long> returnedUpTo = new HashMap<>();
    /** The partitions whose skipped records may not be committed yet. */
    private final Set<TopicPartition> withSkippedRecords = new HashSet<>();
    private final Set<String> watched = new HashSet<>();
    private long committedAt = Time.nowMs();
    private boolean hasUnsubscribed;

    ConsumerFilter(Consumer<K, V> inner, Gate gate, boolean commitsSkipped) {
        this.inner = inner;
        this.gate = gate;
        this.commitsSkipped = commitsSkipped;
    }

    @Override
    public Object invoke(Object self, Method method, Object[] arguments) throws Throwable {
        if (method.getName().equals("poll")) {
            return poll(arguments[0] instanceof Duration timeout ? timeout : Duration.ofMillis((Long) arguments[0]));
        }
        Object result = Proxies.forward(inner, method, arguments);
        switch (method.getName()) {
            case "pause" ->
                    ((Collection<?>) arguments[0]).forEach(partition -> pausedByCaller.add((TopicPartition) partition));
            case "resume" -> pausedByCaller.removeAll((Collection<?>) arguments[0]);
            case "paused" -> {
                // Hide the filter's own pauses, so that the caller sees only the partitions that it paused.
                Set<Object> paused = new HashSet<>((Collection<?>) result);
                paused.removeIf(partition -> waiting.containsKey(partition) && !pausedByCaller.contains(partition));
                return paused;
            }
            default -> {}
        }
        return result;
    }

    /** Polls without filtering. The caller must call {@link #decide} for each record. */
    ConsumerRecords<K, V> fetch(Duration timeout) {
        if (gate.passesAll()) {
            return inner.poll(timeout);
        }
        Duration longest = waiting.isEmpty() ? LONGEST_POLL : TICK;
        Duration wait = timeout.compareTo(longest) < 0 ? timeout : longest;
        if (gate.hasEnded()) {
            if (!hasUnsubscribed) {
                inner.unsubscribe();
                hasUnsubscribed = true;
            }
            Time.sleep(wait.toMillis());
            return ConsumerRecords.empty();
        }
        for (String topic : inner.subscription()) {
            if (watched.add(topic)) {
                gate.watch(topic);
            }
        }
        resumeSealed();
        commitSkipped();
        try {
            return inner.poll(wait);
        } catch (RecordDeserializationException unreadable) {
            skipUnlessOwned(unreadable);
            return ConsumerRecords.empty();
        }
    }

    private ConsumerRecords<K, V> poll(Duration timeout) {
        ConsumerRecords<K, V> records = fetch(timeout);
        Map<TopicPartition, List<ConsumerRecord<K, V>>> kept = new HashMap<>();
        int count = 0;
        for (TopicPartition partition : records.partitions()) {
            List<ConsumerRecord<K, V>> owned = filterOwned(partition, records.records(partition));
            if (!owned.isEmpty()) {
                kept.put(partition, owned);
                returnedUpTo.put(partition, owned.get(owned.size() - 1).offset() + 1);
                count += owned.size();
            }
        }
        return count == records.count() ? records : rebuild(records, kept);
    }

    /**
     * Handles a record that cannot be deserialized. Another version may use a format that this one cannot read, so the
     * error is thrown again only if this version owns the record.
     */
    private void skipUnlessOwned(RecordDeserializationException unreadable) {
        TopicPartition partition = unreadable.topicPartition();
        Gate.Decision decision;
        try {
            decision = decide(partition, unreadable.offset(), RecordBaggage.of(unreadable.headers()));
        } catch (NoSuchMethodError beforeKafka38) {
            throw unreadable;
        }
        if (decision == Gate.Decision.PROCESS) {
            throw unreadable;
        } else if (decision == Gate.Decision.WAIT) {
            deferFrom(partition, unreadable.offset());
        } else {
            inner.seek(partition, unreadable.offset() + 1);
            noteSkipped(partition);
        }
    }

    /**
     * Builds the result of a poll from the kept records. In kafka-clients 4, the result also carries the offsets to
     * commit, which must not pass a waiting record.
     */
    @SuppressWarnings("unchecked")
    private ConsumerRecords<K,
            V> rebuild(ConsumerRecords<K, V> all, Map<TopicPartition, List<ConsumerRecord<K, V>>> kept) {
        if (NEXT_OFFSETS == null) {
            return new ConsumerRecords<>(kept);
        }
        try {
            Map<TopicPartition, OffsetAndMetadata> next =
                    new HashMap<>((Map<TopicPartition, OffsetAndMetadata>) NEXT_OFFSETS.invoke(all));
            waiting.forEach((partition, waitingOffset) -> {
                OffsetAndMetadata end = next.get(partition);
                if (end != null && end.offset() > waitingOffset) {
                    next.put(partition, new OffsetAndMetadata(waitingOffset));
                }
            });
            return ConsumerRecords.class.getConstructor(Map.class, Map.class).newInstance(kept, next);
        } catch (ReflectiveOperationException error) {
            throw new IllegalStateException("this version of kafka-clients is not supported", error);
        }
    }

    /** Seeks back to the record, and pauses its partition until the gate can decide on it. */
    void deferFrom(TopicPartition partition, long offset) {
        inner.seek(partition, offset);
        inner.pause(Set.of(partition));
        waiting.put(partition, offset);
    }

    private void noteSkipped(TopicPartition partition) {
        if (commitsSkipped) {
            withSkippedRecords.add(partition);
        }
    }

    private List<ConsumerRecord<K, V>> filterOwned(TopicPartition partition, List<ConsumerRecord<K, V>> records) {
        // The partition delivered records, so it is not paused. A rebalance ends a pause without a call to resume.
        pausedByCaller.remove(partition);
        List<ConsumerRecord<K, V>> owned = new ArrayList<>(records.size());
        for (ConsumerRecord<K, V> record : records) {
            Gate.Decision decision = decide(partition, record.offset(), RecordBaggage.of(record.headers()));
            if (decision == Gate.Decision.WAIT) {
                deferFrom(partition, record.offset());
                break;
            } else if (decision == Gate.Decision.PROCESS) {
                owned.add(record);
            } else {
                noteSkipped(partition);
            }
        }
        return owned;
    }

    Gate.Decision decide(TopicPartition partition, long offset, RecordBaggage baggage) {
        return gate.decidePatiently(partition.topic(), partition.partition(), offset, baggage.key());
    }

    private void resumeSealed() {
        for (TopicPartition partition : List.copyOf(waiting.keySet())) {
            if (gate.isSealed(partition.topic(), partition.partition(), waiting.get(partition))) {
                waiting.remove(partition);
                if (inner.assignment().contains(partition) && !pausedByCaller.contains(partition)) {
                    inner.resume(Set.of(partition));
                }
            }
        }
    }

    /** Commits the position of each partition in which only skipped records are uncommitted. */
    private void commitSkipped() {
        if (withSkippedRecords.isEmpty() || Time.nowMs() - committedAt < COMMIT_INTERVAL.toMillis()) {
            return;
        }
        committedAt = Time.nowMs();
        withSkippedRecords.retainAll(inner.assignment());
        try {
            Map<TopicPartition, OffsetAndMetadata> committed =
                    inner.committed(Set.copyOf(withSkippedRecords), COMMIT_INTERVAL);
            Map<TopicPartition, OffsetAndMetadata> toCommit = new HashMap<>();
            for (TopicPartition partition : List.copyOf(withSkippedRecords)) {
                long committedOffset = committed.get(partition) == null ? 0 : committed.get(partition).offset();
                if (committedOffset >= returnedUpTo.getOrDefault(partition, 0L)) {
                    long position = inner.position(partition, COMMIT_INTERVAL);
                    if (position > committedOffset) {
                        toCommit.put(partition, new OffsetAndMetadata(position));
                    } else {
                        withSkippedRecords.remove(partition);
                    }
                }
            }
            if (!toCommit.isEmpty()) {
                // The next call reads the committed offsets, and tries again if this commit failed.
                inner.commitAsync(toCommit, (offsets, error) -> {});
            }
        } catch (RetriableException error) {
            LoggerFactory.getLogger(ConsumerFilter.class).debug("could not commit skipped records", error);
        }
    }
}
