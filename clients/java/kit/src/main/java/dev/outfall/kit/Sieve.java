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
 * Stands in front of a consumer, and leaves out of each poll the records that are not this version's.
 *
 * <p>A record that must wait is put back, and its partition is paused. So the consumer's position never passes
 * a record that was neither handed out nor skipped. A caller that commits by offset never sees the skipped
 * ones, so the position is committed here, once the caller has committed all that it was handed.
 */
final class Sieve<K, V> implements InvocationHandler {
    private static final Duration TICK = Duration.ofMillis(20);
    private static final Duration LONGEST_POLL = Duration.ofMillis(200);
    private static final Duration COMMIT_INTERVAL = Duration.ofMillis(1000);
    private static final Method NEXT_OFFSETS =
            Stream.of(ConsumerRecords.class.getMethods()).filter(method -> method.getName().equals("nextOffsets")).findAny().orElse(null);

    private final Consumer<K, V> inner;
    private final Gate gate;
    private final boolean commitsSkipped;
    /** The offset that waits. */
    private final Map<TopicPartition, Long> waiting = new HashMap<>();
    private final Set<TopicPartition> pausedByCaller = new HashSet<>();
    /** The offset after the last record that was handed out. */
    private final Map<TopicPartition, Long> handedOut = new HashMap<>();
    private final Set<TopicPartition> endsInSkipped = new HashSet<>();
    private final Set<String> watched = new HashSet<>();
    private long committedAt = Gate.now();
    private boolean hasLeft;

    Sieve(Consumer<K, V> inner, Gate gate, boolean commitsSkipped) {
        this.inner = inner;
        this.gate = gate;
        this.commitsSkipped = commitsSkipped;
    }

    @Override
    public Object invoke(Object self, Method method, Object[] arguments) throws Throwable {
        if (method.getName().equals("poll")) {
            return poll(arguments[0] instanceof Duration timeout ? timeout : Duration.ofMillis((Long) arguments[0]));
        }
        Object result = Calls.forward(inner, method, arguments);
        switch (method.getName()) {
            case "pause" -> ((Collection<?>) arguments[0]).forEach(partition -> pausedByCaller.add((TopicPartition) partition));
            case "resume" -> pausedByCaller.removeAll((Collection<?>) arguments[0]);
            case "paused" -> {
                Set<Object> paused = new HashSet<>((Collection<?>) result);
                paused.removeIf(partition -> waiting.containsKey(partition) && !pausedByCaller.contains(partition));
                return paused;
            }
            default -> {}
        }
        return result;
    }

    /** With every version's records, for a caller that asks {@link #decide} about each. */
    ConsumerRecords<K, V> fetch(Duration timeout) {
        if (gate.passesAll()) {
            return inner.poll(timeout);
        }
        Duration longest = waiting.isEmpty() ? LONGEST_POLL : TICK;
        Duration wait = timeout.compareTo(longest) < 0 ? timeout : longest;
        if (gate.hasEnded()) {
            if (!hasLeft) {
                inner.unsubscribe();
                hasLeft = true;
            }
            Calls.sleep(wait.toMillis());
            return ConsumerRecords.empty();
        }
        inner.subscription().stream().filter(watched::add).forEach(gate::watch);
        resumeSealed();
        commitSkipped();
        try {
            return inner.poll(wait);
        } catch (RecordDeserializationException unreadable) {
            passOver(unreadable);
            return ConsumerRecords.empty();
        }
    }

    private ConsumerRecords<K, V> poll(Duration timeout) {
        ConsumerRecords<K, V> records = fetch(timeout);
        Map<TopicPartition, List<ConsumerRecord<K, V>>> kept = new HashMap<>();
        int count = 0;
        for (TopicPartition partition : records.partitions()) {
            List<ConsumerRecord<K, V>> own = sift(partition, records.records(partition));
            if (!own.isEmpty()) {
                kept.put(partition, own);
                handedOut.put(partition, own.get(own.size() - 1).offset() + 1);
                count += own.size();
            }
        }
        return count == records.count() ? records : rebuild(records, kept);
    }

    /** Another version's record may have a form that this one cannot read. Its own is thrown again. */
    private void passOver(RecordDeserializationException unreadable) {
        TopicPartition partition = unreadable.topicPartition();
        Gate.Decision decision;
        try {
            decision = decide(partition, unreadable.offset(), Tag.of(unreadable.headers()));
        } catch (NoSuchMethodError beforeKafka38) {
            throw unreadable;
        }
        if (decision == Gate.Decision.PROCESS) {
            throw unreadable;
        } else if (decision == Gate.Decision.WAIT) {
            putBack(partition, unreadable.offset());
        } else {
            inner.seek(partition, unreadable.offset() + 1);
            noteSkipped(partition);
        }
    }

    /** From kafka-clients 4 on, records carry the offsets to commit after them. */
    @SuppressWarnings("unchecked")
    private ConsumerRecords<K, V> rebuild(ConsumerRecords<K, V> all, Map<TopicPartition, List<ConsumerRecord<K, V>>> kept) {
        if (NEXT_OFFSETS == null) {
            return new ConsumerRecords<>(kept);
        }
        try {
            Map<TopicPartition, OffsetAndMetadata> next = new HashMap<>((Map<TopicPartition, OffsetAndMetadata>) NEXT_OFFSETS.invoke(all));
            waiting.forEach((partition, offset) -> next.computeIfPresent(partition,
                    (same, end) -> end.offset() > offset ? new OffsetAndMetadata(offset) : end));
            return ConsumerRecords.class.getConstructor(Map.class, Map.class).newInstance(kept, next);
        } catch (ReflectiveOperationException changed) {
            throw new IllegalStateException("this version of kafka-clients is not supported", changed);
        }
    }

    void putBack(TopicPartition partition, long offset) {
        inner.seek(partition, offset);
        inner.pause(Set.of(partition));
        waiting.put(partition, offset);
    }

    private void noteSkipped(TopicPartition partition) {
        if (commitsSkipped) {
            endsInSkipped.add(partition);
        }
    }

    private List<ConsumerRecord<K, V>> sift(TopicPartition partition, List<ConsumerRecord<K, V>> records) {
        // A rebalance ends a pause without a word.
        pausedByCaller.remove(partition);
        List<ConsumerRecord<K, V>> own = new ArrayList<>(records.size());
        for (ConsumerRecord<K, V> record : records) {
            Gate.Decision decision = decide(partition, record.offset(), Tag.of(record.headers()));
            if (decision == Gate.Decision.WAIT) {
                putBack(partition, record.offset());
                break;
            } else if (decision == Gate.Decision.PROCESS) {
                own.add(record);
            } else {
                noteSkipped(partition);
            }
        }
        return own;
    }

    Gate.Decision decide(TopicPartition partition, long offset, Tag tag) {
        return gate.decidePatiently(partition.topic(), partition.partition(), offset, tag.key());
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

    private void commitSkipped() {
        if (endsInSkipped.isEmpty() || Gate.now() - committedAt < COMMIT_INTERVAL.toMillis()) {
            return;
        }
        committedAt = Gate.now();
        endsInSkipped.retainAll(inner.assignment());
        try {
            Map<TopicPartition, OffsetAndMetadata> committed = inner.committed(Set.copyOf(endsInSkipped), COMMIT_INTERVAL);
            Map<TopicPartition, OffsetAndMetadata> passed = new HashMap<>();
            for (TopicPartition partition : List.copyOf(endsInSkipped)) {
                long done = committed.get(partition) == null ? 0 : committed.get(partition).offset();
                if (done >= handedOut.getOrDefault(partition, 0L)) {
                    long position = inner.position(partition, COMMIT_INTERVAL);
                    if (position > done) {
                        passed.put(partition, new OffsetAndMetadata(position));
                    } else {
                        endsInSkipped.remove(partition);
                    }
                }
            }
            if (!passed.isEmpty()) {
                // The next round sees whether it has worked.
                inner.commitAsync(passed, (offsets, error) -> {});
            }
        } catch (RetriableException later) {
            LoggerFactory.getLogger(Sieve.class).debug("could not commit skipped records", later);
        }
    }
}
