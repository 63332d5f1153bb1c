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

/** Feeds the window from Kafka. A record that the gate or a full window makes wait is put back. */
final class Dispatcher implements ConsumerRebalanceListener {
    private static final Logger LOG = LoggerFactory.getLogger(Dispatcher.class);
    private static final Duration TICK = Duration.ofMillis(50);
    private static final Duration COMMIT_TIMEOUT = Duration.ofSeconds(10);
    private static final long COMMIT_INTERVAL_MS = 200;
    /** Also how long one poll's records wait for room, before the rest are put back. */
    private static final long SWEEP_INTERVAL_MS = 1000;
    private static final long NO_SEAL = -1;

    private final Consumer<byte[], byte[]> consumer;
    private final Gate gate;
    private final Crew crew;
    private final Options options;
    /** With the offset that must first be sealed. */
    private final Map<TopicPartition, Long> paused = new HashMap<>();
    private Map<TopicPartition, Long> committed = Map.of();

    Dispatcher(Consumer<byte[], byte[]> consumer, Gate gate, Crew crew, Options options) {
        this.consumer = consumer;
        this.gate = gate;
        this.crew = crew;
        this.options = options;
    }

    /** Until the crew stops, the thread is interrupted or the sandbox ends. Returns whether it was interrupted. */
    boolean run(Collection<String> topics) {
        consumer.subscribe(topics, this);
        topics.forEach(gate::watch);
        boolean wasInterrupted;
        try {
            feed();
        } catch (InterruptException interrupted) {
            LOG.debug("interrupted, so stopping");
        } finally {
            crew.isStopping = true;
            wasInterrupted = Thread.interrupted();
            onPartitionsRevoked(crew.places(0));
        }
        return wasInterrupted;
    }

    private void feed() {
        long committedAt = Gate.now();
        long sweptAt = committedAt;
        while (!crew.isStopping && !gate.hasEnded()) {
            resume();
            ConsumerRecords<byte[], byte[]> records = consumer.poll(TICK);
            long now = Gate.now();
            for (TopicPartition place : records.partitions()) {
                dispatch(place, records.records(place), now + SWEEP_INTERVAL_MS);
            }
            if (now - committedAt >= COMMIT_INTERVAL_MS) {
                commit();
                committedAt = now;
            }
            if (now - sweptAt >= SWEEP_INTERVAL_MS && options.needsTables()) {
                crew.addChore(new TopicPartition("", -1), new byte[0], new Task(Task.Kind.SWEEP, null, null));
                sweptAt = now;
            }
        }
    }

    private void dispatch(TopicPartition place, List<ConsumerRecord<byte[], byte[]>> records, long deadline) {
        for (ConsumerRecord<byte[], byte[]> record : records) {
            boolean hasRoom = !crew.isStopping && crew.waitForRoom(deadline - Gate.now());
            String key = Tag.of(record.headers()).key();
            Gate.Decision decision = hasRoom ? gate.decidePatiently(place.topic(), place.partition(), record.offset(), key) : Gate.Decision.WAIT;
            if (decision == Gate.Decision.WAIT) {
                consumer.seek(place, record.offset());
                consumer.pause(Set.of(place));
                paused.put(place, hasRoom ? record.offset() : NO_SEAL);
                return;
            } else if (decision == Gate.Decision.PROCESS) {
                crew.add(place, new Task(Task.Kind.HANDLE, record, null));
            } else if (options.guard && record.headers().lastHeader("sequence") != null) {
                crew.add(place, new Task(Task.Kind.PASS, record, null));
            } else {
                crew.skip(place, record.offset());
            }
        }
    }

    private void resume() {
        for (TopicPartition place : List.copyOf(paused.keySet())) {
            crew.disturb();
            long offset = paused.get(place);
            if (crew.waitForRoom(0) && (offset == NO_SEAL || gate.isSealed(place.topic(), place.partition(), offset))) {
                paused.remove(place);
                consumer.resume(Set.of(place));
            }
        }
    }

    private void commit() {
        Map<TopicPartition, Long> offsets = crew.offsets();
        if (!offsets.equals(committed)) {
            committed = offsets;
            consumer.commitAsync(wrap(offsets), (tried, error) -> committed = error == null ? committed : Map.of());
        }
    }

    @Override
    public void onPartitionsAssigned(Collection<TopicPartition> places) {
        places.forEach(place -> crew.assignedAt.put(place, Gate.now()));
    }

    @Override
    public void onPartitionsRevoked(Collection<TopicPartition> places) {
        Map<TopicPartition, Long> offsets = giveUp(places);
        try {
            if (!offsets.isEmpty()) {
                consumer.commitSync(wrap(offsets), COMMIT_TIMEOUT);
            }
        } catch (KafkaException error) {
            LOG.warn("could not commit, so some records will come again: {}", error.toString());
        }
    }

    @Override
    public void onPartitionsLost(Collection<TopicPartition> places) {
        giveUp(places);
    }

    private Map<TopicPartition, Long> giveUp(Collection<TopicPartition> places) {
        places.forEach(paused::remove);
        committed = Map.of();
        return crew.revoke(places);
    }

    private static Map<TopicPartition, OffsetAndMetadata> wrap(Map<TopicPartition, Long> offsets) {
        Map<TopicPartition, OffsetAndMetadata> wrapped = new HashMap<>();
        offsets.forEach((place, offset) -> wrapped.put(place, new OffsetAndMetadata(offset)));
        return wrapped;
    }
}
