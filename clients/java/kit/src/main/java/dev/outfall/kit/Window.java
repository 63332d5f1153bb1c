package dev.outfall.kit;

import java.util.ArrayDeque;
import java.util.Collection;
import java.util.Comparator;
import java.util.Deque;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.PriorityQueue;
import java.util.Queue;
import org.apache.kafka.common.TopicPartition;

/**
 * The records in flight: which may run, and how far each partition may be committed. It does no I/O.
 *
 * <p>Only the first job of a lane can be taken, and it stays first until it is finished, so an entity's jobs run in
 * order and one at a time. A partition's offset is that of its oldest unfinished job. The jobs of a revoked partition
 * are dropped without being finished, so its offset never passes them.
 */
final class Window<T> {
    private final long maxJobs;
    private final long maxBytes;
    private final Map<TopicPartition, Partition> partitions = new HashMap<>();
    private final Map<Object, Deque<Job<T>>> lanes = new HashMap<>();
    private final Queue<Job<T>> ready = new PriorityQueue<>(Comparator.comparingLong(Job::number));
    private final Queue<Delay<T>> delayed = new PriorityQueue<>(Comparator.comparingLong(Delay::until));
    private long jobs;
    private long bytes;
    private long count;

    record Job<T>(long number, Partition partition, Object lane, long size, T task) {}

    private record Delay<T>(long until, Job<T> job) {}

    private static final class Partition {
        /** Offsets, by the job's number. */
        final Map<Long, Long> unfinished = new LinkedHashMap<>();
        Long end;
        int running;
        boolean isRevoked;
    }

    Window(long maxJobs, long maxBytes) {
        this.maxJobs = maxJobs;
        this.maxBytes = maxBytes;
    }

    boolean hasRoom() {
        return jobs < maxJobs && bytes < maxBytes;
    }

    long wakesAt() {
        return delayed.isEmpty() ? Long.MAX_VALUE : delayed.peek().until();
    }

    boolean hasLane(Object lane) {
        return lanes.containsKey(lane);
    }

    /** A job without an offset holds no commit back. One without a lane has no order. */
    void add(TopicPartition place, Long offset, Object lane, long size, T task) {
        Job<T> job = new Job<>(count++, partition(place), lane == null ? new Object() : lane, size, task);
        jobs++;
        bytes += size;
        if (offset != null) {
            job.partition.unfinished.put(job.number, offset);
            job.partition.end = offset + 1;
        }
        Deque<Job<T>> line = lanes.computeIfAbsent(job.lane, key -> new ArrayDeque<>());
        line.add(job);
        if (line.size() == 1) {
            ready.add(job);
        }
    }

    void skip(TopicPartition place, long offset) {
        partition(place).end = offset + 1;
    }

    /** The oldest job that may run, or null. Give it back with {@link #finish} or {@link #delay}. */
    Job<T> take(long now) {
        while (wakesAt() <= now) {
            ready.add(delayed.remove().job());
        }
        for (Job<T> job = ready.poll(); job != null; job = ready.poll()) {
            if (!job.partition.isRevoked) {
                job.partition.running++;
                return job;
            }
            leave(job);
        }
        return null;
    }

    void finish(Job<T> job) {
        job.partition.running--;
        job.partition.unfinished.remove(job.number);
        leave(job);
    }

    void delay(Job<T> job, long until) {
        job.partition.running--;
        if (job.partition.isRevoked) {
            leave(job);
        } else {
            delayed.add(new Delay<>(until, job));
        }
    }

    /** No job of theirs starts from now on. */
    void revoke(Collection<TopicPartition> places) {
        places.forEach(place -> partition(place).isRevoked = true);
        List<Job<T>> dropped = delayed.stream().map(Delay::job).filter(job -> job.partition.isRevoked).toList();
        delayed.removeIf(delay -> delay.job.partition.isRevoked);
        ready.addAll(dropped);
    }

    boolean isRevokedJobRunning() {
        return partitions.values().stream().anyMatch(partition -> partition.isRevoked && partition.running > 0);
    }

    void forgetRevoked() {
        partitions.values().removeIf(partition -> partition.isRevoked);
    }

    /** What may be committed. */
    Map<TopicPartition, Long> offsets() {
        Map<TopicPartition, Long> offsets = new HashMap<>();
        partitions.forEach((place, partition) -> {
            if (partition.end != null) {
                offsets.put(place, partition.unfinished.values().stream().findFirst().orElse(partition.end));
            }
        });
        return offsets;
    }

    private Partition partition(TopicPartition place) {
        return partitions.computeIfAbsent(place, key -> new Partition());
    }

    private void leave(Job<T> job) {
        jobs--;
        bytes -= job.size;
        Deque<Job<T>> line = lanes.get(job.lane);
        line.remove();
        if (line.isEmpty()) {
            lanes.remove(job.lane);
        } else {
            ready.add(line.peek());
        }
    }
}
