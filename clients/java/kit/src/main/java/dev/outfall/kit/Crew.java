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

/** The window, as the thread that polls and the workers share it. */
final class Crew {
    /** How long a rebalance or a stop waits for the handlers that are running. */
    private static final long GRACE_MS = 30_000;
    private static final long LONGEST_NAP_MS = 200;

    final Map<TopicPartition, Long> assignedAt = new ConcurrentHashMap<>();
    final AtomicReference<Throwable> failure = new AtomicReference<>();
    volatile boolean isStopping;

    private volatile long disturbedAt = Long.MIN_VALUE;
    private final Window<Task> window;
    private final Lock lock = new ReentrantLock();
    private final Condition hasWork = lock.newCondition();
    private final Condition hasFinished = lock.newCondition();

    private record Lane(String topic, ByteBuffer key) {}

    Crew(Options options) {
        window = new Window<>(options.maxInFlight, options.maxInFlightBytes);
    }

    void add(TopicPartition place, Task task) {
        ConsumerRecord<byte[], byte[]> record = task.record;
        long size = length(record.key()) + length(record.value());
        for (Header header : record.headers()) {
            size += header.key().length() + length(header.value());
        }
        long total = size;
        Lane lane = record.key() == null ? null : new Lane(record.topic(), ByteBuffer.wrap(record.key().clone()));
        change(() -> window.add(place, record.offset(), lane, total, task));
    }

    /** Unless the lane is busy. */
    void addChore(TopicPartition place, byte[] key, Task task) {
        Lane lane = new Lane(place.topic(), ByteBuffer.wrap(key));
        change(() -> {
            if (!window.hasLane(lane)) {
                window.add(place, null, lane, 0, task);
            }
        });
    }

    void skip(TopicPartition place, long offset) {
        locked(() -> {
            window.skip(place, offset);
            return null;
        });
    }

    boolean waitForRoom(long milliseconds) {
        return locked(() -> await(window::hasRoom, milliseconds));
    }

    Map<TopicPartition, Long> offsets() {
        return locked(window::offsets);
    }

    /** Reading is held up, so what is missing may only be late. */
    void disturb() {
        disturbedAt = Gate.now();
    }

    /** Those that have been read, undisturbed, for at least so long. */
    List<TopicPartition> places(long ageMs) {
        return assignedAt.entrySet().stream()
                .filter(entry -> ageMs == 0 || Gate.now() - ageMs >= Math.max(entry.getValue(), disturbedAt))
                .map(Map.Entry::getKey).toList();
    }

    /** Waits for their running jobs, and returns the offsets as they then are. */
    Map<TopicPartition, Long> revoke(Collection<TopicPartition> places) {
        places.forEach(assignedAt::remove);
        return locked(() -> {
            window.revoke(places);
            hasWork.signalAll();
            await(() -> !window.isRevokedJobRunning(), GRACE_MS);
            Map<TopicPartition, Long> offsets = window.offsets();
            window.forgetRevoked();
            return offsets;
        });
    }

    /** Until the crew stops. A step returns the milliseconds before the task's next one, or null at its end. */
    void work(Function<Task, Long> step) {
        while (!isStopping) {
            Window.Job<Task> job = locked(this::takeOrNap);
            if (job != null) {
                giveBack(job, attempt(step, job.task()));
            }
        }
    }

    private Window.Job<Task> takeOrNap() {
        long now = Gate.now();
        Window.Job<Task> job = window.take(now);
        if (job == null) {
            try {
                hasWork.await(Math.min(window.wakesAt(), now + LONGEST_NAP_MS) - now, TimeUnit.MILLISECONDS);
            } catch (InterruptedException leftByHandler) {
                return null;
            }
        }
        return job;
    }

    private Long attempt(Function<Task, Long> step, Task task) {
        try {
            return step.apply(task);
        } catch (RuntimeException | Error fatal) {
            failure.compareAndSet(null, fatal);
            isStopping = true;
            return GRACE_MS;
        }
    }

    private void giveBack(Window.Job<Task> job, Long pause) {
        locked(() -> {
            if (pause == null) {
                window.finish(job);
            } else {
                window.delay(job, Gate.now() + pause);
                hasWork.signal();
            }
            hasFinished.signal();
            return null;
        });
    }

    /** An interrupt stops the crew, and ends the wait. */
    private boolean await(BooleanSupplier condition, long milliseconds) {
        try {
            long left = TimeUnit.MILLISECONDS.toNanos(milliseconds);
            while (left > 0 && !condition.getAsBoolean()) {
                left = hasFinished.awaitNanos(left);
            }
        } catch (InterruptedException interrupted) {
            isStopping = true;
            Thread.currentThread().interrupt();
        }
        return condition.getAsBoolean();
    }

    private void change(Runnable action) {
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

    private static long length(byte[] bytes) {
        return bytes == null ? 0 : bytes.length;
    }
}
