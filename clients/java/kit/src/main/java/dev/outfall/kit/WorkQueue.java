package dev.outfall.kit;

import java.nio.ByteBuffer;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicReference;
import java.util.concurrent.locks.Condition;
import java.util.concurrent.locks.Lock;
import java.util.concurrent.locks.ReentrantLock;
import java.util.function.BooleanSupplier;
import java.util.function.Function;
import java.util.function.Supplier;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.header.Header;

/** Shares the {@link Window} between the dispatcher's thread and the workers, and tells them all when to stop. */
final class WorkQueue {
    /** How long a rebalance or a stop waits for the handlers that are running. */
    private static final long HANDLER_GRACE_PERIOD_MS = 30_000;
    /** How often an idle worker checks whether it must stop. */
    private static final long MAX_IDLE_WAIT_MS = 200;

    final Map<TopicPartition, Long> assignedAt = new ConcurrentHashMap<>();
    /** The first failure that stopped the processor. */
    final AtomicReference<Throwable> failure = new AtomicReference<>();
    volatile boolean isStopping;

    private volatile long interruptedAt = Long.MIN_VALUE;
    private final Window<Task> window;
    private final Lock lock = new ReentrantLock();
    private final Condition hasWork = lock.newCondition();
    private final Condition hasFinished = lock.newCondition();

    private record Lane(String topic, ByteBuffer key) {}

    WorkQueue(Options options) {
        window = new Window<>(options.maxInFlight, options.maxInFlightBytes);
    }

    /** Queues a record from Kafka in its entity's lane. */
    void add(TopicPartition partition, Task task) {
        ConsumerRecord<byte[], byte[]> record = task.record;
        long size = sizeOf(record);
        Lane lane = record.key() == null ? null : new Lane(record.topic(), ByteBuffer.wrap(record.key().clone()));
        changeAndWakeWorker(() -> window.add(partition, record.offset(), lane, size, task));
    }

    /** Queues a task that has no Kafka record, unless its lane already has a job. */
    void addIfLaneIdle(TopicPartition partition, byte[] key, Task task) {
        Lane lane = new Lane(partition.topic(), ByteBuffer.wrap(key));
        changeAndWakeWorker(() -> {
            if (!window.hasLane(lane)) {
                window.add(partition, null, lane, 0, task);
            }
        });
    }

    void skip(TopicPartition partition, long offset) {
        locked(() -> {
            window.skip(partition, offset);
            return null;
        });
    }

    /** Blocks until the window has room for a record. Returns false if it is still full after the timeout. */
    boolean waitForRoom(long milliseconds) {
        return locked(() -> awaitFinishedJobs(window::hasRoom, milliseconds));
    }

    Map<TopicPartition, Long> offsets() {
        return locked(window::offsets);
    }

    /**
     * Records that reading was interrupted. A missing event may then only be late, so no gap times out until a whole
     * gap timeout has passed again.
     */
    void restartGapTimers() {
        interruptedAt = Time.nowMs();
    }

    List<TopicPartition> assignedPartitions() {
        return List.copyOf(assignedAt.keySet());
    }

    /** Returns the assigned partitions that have been read without interruption for at least this long. */
    List<TopicPartition> partitionsReadFor(long milliseconds) {
        long cutoff = Time.nowMs() - milliseconds;
        return assignedAt.entrySet().stream()
                .filter(entry -> milliseconds == 0 || Math.max(entry.getValue(), interruptedAt) <= cutoff)
                .map(Map.Entry::getKey)
                .toList();
    }

    /**
     * Drops the partitions' queued jobs, and waits for their running jobs to return. Returns the offsets that may
     * then be committed.
     */
    Map<TopicPartition, Long> revoke(Collection<TopicPartition> partitions) {
        partitions.forEach(assignedAt::remove);
        return locked(() -> {
            window.revoke(partitions);
            hasWork.signalAll();
            awaitFinishedJobs(() -> !window.isRevokedJobRunning(), HANDLER_GRACE_PERIOD_MS);
            Map<TopicPartition, Long> offsets = window.offsets();
            window.forgetRevoked();
            return offsets;
        });
    }

    /**
     * Runs tasks on the calling thread until the queue is stopped.
     *
     * <p>The step returns the milliseconds until the task's next step, or null if the task is finished. If it throws,
     * the processor stops.
     */
    void work(Function<Task, Long> step) {
        while (!isStopping) {
            Window.Job<Task> job = locked(this::takeOrWait);
            if (job != null) {
                giveBack(job, runStep(step, job.task()));
            }
        }
    }

    /** Returns a job that may run. If there is none, waits briefly and returns null. */
    private Window.Job<Task> takeOrWait() {
        long now = Time.nowMs();
        Window.Job<Task> job = window.take(now);
        if (job == null) {
            try {
                hasWork.await(Math.min(window.nextDueAt(), now + MAX_IDLE_WAIT_MS) - now, TimeUnit.MILLISECONDS);
            } catch (InterruptedException interrupted) {
                // A handler left the interrupt flag set. That is no reason to end the worker.
                return null;
            }
        }
        return job;
    }

    private Long runStep(Function<Task, Long> step, Task task) {
        try {
            return step.apply(task);
        } catch (RuntimeException | Error fatal) {
            failure.compareAndSet(null, fatal);
            isStopping = true;
            // The task stays unfinished, so that its offset is not committed.
            return HANDLER_GRACE_PERIOD_MS;
        }
    }

    private void giveBack(Window.Job<Task> job, Long pause) {
        locked(() -> {
            if (pause == null) {
                window.finish(job);
            } else {
                window.delay(job, Time.nowMs() + pause);
                hasWork.signal();
            }
            hasFinished.signal();
            return null;
        });
    }

    /** Waits until the condition holds, and returns whether it does. An interrupt ends the wait and stops the queue. */
    private boolean awaitFinishedJobs(BooleanSupplier condition, long milliseconds) {
        try {
            long remainingNanos = TimeUnit.MILLISECONDS.toNanos(milliseconds);
            while (remainingNanos > 0 && !condition.getAsBoolean()) {
                remainingNanos = hasFinished.awaitNanos(remainingNanos);
            }
        } catch (InterruptedException interrupted) {
            isStopping = true;
            Thread.currentThread().interrupt();
        }
        return condition.getAsBoolean();
    }

    private void changeAndWakeWorker(Runnable action) {
        locked(() -> {
            action.run();
            hasWork.signal();
            return null;
        });
    }

    private <T> T locked(Supplier<T> action) {
        lock.lock();
        try {
            return action.get();
        } finally {
            lock.unlock();
        }
    }

    private static long sizeOf(ConsumerRecord<byte[], byte[]> record) {
        long size = length(record.key()) + length(record.value());
        for (Header header : record.headers()) {
            size += header.key().length() + length(header.value());
        }
        return size;
    }

    private static long length(byte[] bytes) {
        return bytes == null ? 0 : bytes.length;
    }
}
