package dev.outfall.kit;

import java.time.Duration;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.InterruptException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Polls Kafka, adds each record to the work queue, and commits the offsets of finished records.
 *
 * <p>If the gate cannot decide yet or the window is full, the dispatcher seeks back to the record and pauses its
 * partition.
 */
final class Dispatcher implements ConsumerRebalanceListener {
    private static final Logger LOG = LoggerFactory.getLogger(Dispatcher.class);
    private static final Duration TICK = Duration.ofMillis(50);
    private static final Duration COMMIT_TIMEOUT = Duration.ofSeconds(10);
    private static final long COMMIT_INTERVAL_MS = 200;
    /** How often a sweep is queued. It is also how long a poll's records wait for room in the window. */
    private static final long SWEEP_INTERVAL_MS = 1000;
    private static final long WAITS_FOR_ROOM = -1;
    /** A sweep belongs to no real partition. */
    private static final TopicPartition NO_PARTITION = new TopicPartition("", -1);

    private final Consumer<byte[], byte[]> consumer;
    private final Gate gate;
    private final WorkQueue workQueue;
    private final Options options;
    /** For each paused partition, the offset that must be sealed, or {@link #WAITS_FOR_ROOM}. */
    private final Map<TopicPartition, Long> paused = new HashMap<>();
    /** The offsets of the last commit, or an empty map if they must be committed again. */
    private Map<TopicPartition, Long> committed = Map.of();

    Dispatcher(Consumer<byte[], byte[]> consumer, Gate gate, WorkQueue workQueue, Options options) {
        this.consumer = consumer;
        this.gate = gate;
        this.workQueue = workQueue;
        this.options = options;
    }

    /**
     * Blocks until the queue is stopped, the sandbox ends or the thread is interrupted.
     *
     * <p>Returns whether the thread was interrupted. The interrupt flag is cleared so that the final commit can run,
     * and the caller must set it again after closing the consumer.
     */
    boolean run(Collection<String> topics) {
        consumer.subscribe(topics, this);
        topics.forEach(gate::watch);
        boolean wasInterrupted;
        try {
            pollLoop();
        } catch (InterruptException interrupted) {
            LOG.debug("interrupted, so stopping");
        } finally {
            workQueue.isStopping = true;
            wasInterrupted = Thread.interrupted();
            onPartitionsRevoked(workQueue.assignedPartitions());
        }
        return wasInterrupted;
    }

    private void pollLoop() {
        long committedAt = Time.nowMs();
        long sweptAt = committedAt;
        while (!workQueue.isStopping && !gate.hasEnded()) {
            resume();
            ConsumerRecords<byte[], byte[]> records = consumer.poll(TICK);
            long now = Time.nowMs();
            for (TopicPartition partition : records.partitions()) {
                dispatch(partition, records.records(partition), now + SWEEP_INTERVAL_MS);
            }
            if (now - committedAt >= COMMIT_INTERVAL_MS) {
                commit();
                committedAt = now;
            }
            if (now - sweptAt >= SWEEP_INTERVAL_MS && options.needsDatabase()) {
                workQueue.addIfLaneIdle(NO_PARTITION, new byte[0], new Task(Task.Kind.SWEEP, null, null));
                sweptAt = now;
            }
        }
    }

    private void dispatch(TopicPartition partition, List<ConsumerRecord<byte[], byte[]>> records, long deadline) {
        for (ConsumerRecord<byte[], byte[]> record : records) {
            boolean hasRoom = !workQueue.isStopping && workQueue.waitForRoom(deadline - Time.nowMs());
            String key = RecordBaggage.of(record.headers()).key();
            Gate.Decision decision = hasRoom
                    ? gate.decidePatiently(partition.topic(), partition.partition(), record.offset(), key)
                    : Gate.Decision.WAIT;
            if (decision == Gate.Decision.WAIT) {
                consumer.seek(partition, record.offset());
                consumer.pause(Set.of(partition));
                paused.put(partition, hasRoom ? record.offset() : WAITS_FOR_ROOM);
                return;
            } else if (decision == Gate.Decision.PROCESS) {
                workQueue.add(partition, new Task(Task.Kind.HANDLE, record, null));
            } else if (options.guard && record.headers().lastHeader("sequence") != null) {
                workQueue.add(partition, new Task(Task.Kind.PASS, record, null));
            } else {
                workQueue.skip(partition, record.offset());
            }
        }
    }

    private void resume() {
        for (TopicPartition partition : List.copyOf(paused.keySet())) {
            workQueue.restartGapTimers();
            long offset = paused.get(partition);
            if (!workQueue.waitForRoom(0)) {
                continue;
            }
            if (offset == WAITS_FOR_ROOM || gate.isSealed(partition.topic(), partition.partition(), offset)) {
                paused.remove(partition);
                consumer.resume(Set.of(partition));
            }
        }
    }

    private void commit() {
        Map<TopicPartition, Long> offsets = workQueue.offsets();
        if (!offsets.equals(committed)) {
            committed = offsets;
            consumer.commitAsync(toKafkaOffsets(offsets), (attempted, error) -> {
                if (error != null) {
                    committed = Map.of();
                }
            });
        }
    }

    @Override
    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
        partitions.forEach(partition -> workQueue.assignedAt.put(partition, Time.nowMs()));
    }

    @Override
    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
        Map<TopicPartition, Long> offsets = releasePartitions(partitions);
        try {
            if (!offsets.isEmpty()) {
                consumer.commitSync(toKafkaOffsets(offsets), COMMIT_TIMEOUT);
            }
        } catch (KafkaException error) {
            LOG.warn("could not commit, so some records will be delivered again: {}", error.toString());
        }
    }

    @Override
    public void onPartitionsLost(Collection<TopicPartition> partitions) {
        releasePartitions(partitions);
    }

    private Map<TopicPartition, Long> releasePartitions(Collection<TopicPartition> partitions) {
        partitions.forEach(paused::remove);
        committed = Map.of();
        return workQueue.revoke(partitions);
    }

    private static Map<TopicPartition, OffsetAndMetadata> toKafkaOffsets(Map<TopicPartition, Long> offsets) {
        Map<TopicPartition, OffsetAndMetadata> wrapped = new HashMap<>();
        offsets.forEach((partition, offset) -> wrapped.put(partition, new OffsetAndMetadata(offset)));
        return wrapped;
    }
}
