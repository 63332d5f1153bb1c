package dev.outfall.kit;

import java.util.ArrayDeque;
import java.util.Collection;
import java.util.Comparator;
import java.util.Deque;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.PriorityQueue;
import java.util.Queue;
import org.apache.kafka.common.TopicPartition;

/**
 * Tracks the records in flight: which may run next, and how far each partition may be committed.
 *
 * <p>Each entity has a queue of jobs, called its lane. Only the first job of a lane can be taken, and it stays first
 * until it is finished. An entity's jobs therefore run in order, one at a time.
 *
 * <p>A partition is committed up to its oldest unfinished job. The jobs of a revoked partition are dropped without
 * being finished, so the committed offset never passes them, and the partition's next owner receives them again.
 *
 * <p>This class does no I/O and reads no clock.
 */
final class Window<T> {
    private final long maxJobs;
    private final long maxBytes;
    private final Map<TopicPartition, PartitionState> partitions = new HashMap<>();
    private final Map<Object, Deque<Job<T>>> lanes = new HashMap<>();
    private final Queue<Job<T>> ready = new PriorityQueue<>(Comparator.comparingLong(Job::number));
    private final Queue<Delay<T>> delayed = new PriorityQueue<>(Comparator.comparingLong(Delay::until));
    private long jobs;
    private long bytes;
    /** The number for the next job. Jobs are numbered in order of arrival. */
    private long nextNumber;

    record Job<T>(long number, PartitionState partition, Object lane, long size, T task) {}

    private record Delay<T>(long until, Job<T> job) {}

    private static final class PartitionState {
        /** The offset of each unfinished job, by job number. */
        final Map<Long, Long> unfinished = new LinkedHashMap<>();
        /** The offset after the last record that was added or skipped. */
        Long nextOffset;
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

    /** Returns the time at which the first delayed job may run, or Long.MAX_VALUE if there is none. */
    long nextDueAt() {
        return delayed.isEmpty() ? Long.MAX_VALUE : delayed.peek().until();
    }

    boolean hasLane(Object lane) {
        return lanes.containsKey(lane);
    }

    /** Adds a job. A job with a null offset does not delay any commit. A job with a null lane runs in any order. */
    void add(TopicPartition topicPartition, Long offset, Object lane, long size, T task) {
        Job<T> job = new Job<>(nextNumber++, partition(topicPartition), lane == null ? new Object() : lane, size, task);
        jobs++;
        bytes += size;
        if (offset != null) {
            job.partition.unfinished.put(job.number, offset);
            job.partition.nextOffset = offset + 1;
        }
        Deque<Job<T>> laneJobs = lanes.computeIfAbsent(job.lane, key -> new ArrayDeque<>());
        laneJobs.add(job);
        if (laneJobs.size() == 1) {
            ready.add(job);
        }
    }

    /** Records an offset that needs no job, so that a commit can pass it. */
    void skip(TopicPartition topicPartition, long offset) {
        partition(topicPartition).nextOffset = offset + 1;
    }

    /** Takes the oldest job that may run, or returns null. Return the job with {@link #finish} or {@link #delay}. */
    Job<T> take(long now) {
        while (nextDueAt() <= now) {
            ready.add(delayed.remove().job());
        }
        for (Job<T> job = ready.poll(); job != null; job = ready.poll()) {
            if (!job.partition.isRevoked) {
                job.partition.running++;
                return job;
            }
            remove(job);
        }
        return null;
    }

    void finish(Job<T> job) {
        job.partition.running--;
        job.partition.unfinished.remove(job.number);
        remove(job);
    }

    /** Returns a job that must run again later. Its lane stays blocked until the job is finished. */
    void delay(Job<T> job, long until) {
        job.partition.running--;
        if (job.partition.isRevoked) {
            remove(job);
        } else {
            delayed.add(new Delay<>(until, job));
        }
    }

    /** Prevents any further job of these partitions from starting. */
    void revoke(Collection<TopicPartition> topicPartitions) {
        topicPartitions.forEach(topicPartition -> partition(topicPartition).isRevoked = true);
        // Their delayed jobs become ready, so that take() drops them and frees their lanes without delay.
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

    /** Returns the offset that may be committed for each partition. */
    Map<TopicPartition, Long> offsets() {
        Map<TopicPartition, Long> offsets = new HashMap<>();
        partitions.forEach((topicPartition, partition) -> {
            if (partition.nextOffset != null) {
                Optional<Long> oldestUnfinished = partition.unfinished.values().stream().findFirst();
                offsets.put(topicPartition, oldestUnfinished.orElse(partition.nextOffset));
            }
        });
        return offsets;
    }

    private PartitionState partition(TopicPartition topicPartition) {
        return partitions.computeIfAbsent(topicPartition, key -> new PartitionState());
    }

    /** Frees the job's room in the window, and makes the next job of its lane ready. */
    private void remove(Job<T> job) {
        jobs--;
        bytes -= job.size;
        Deque<Job<T>> laneJobs = lanes.get(job.lane);
        laneJobs.remove();
        if (laneJobs.isEmpty()) {
            lanes.remove(job.lane);
        } else {
            ready.add(laneJobs.peek());
        }
    }
}
