package dev.outfall.kit;

import java.util.concurrent.TimeUnit;
import org.apache.kafka.common.errors.InterruptException;

/** A monotonic clock, and a sleep that reports an interrupt as Kafka's clients do. */
final class Time {
    private Time() {}

    /** Returns the milliseconds since an arbitrary moment. The value can be negative. */
    static long nowMs() {
        return TimeUnit.NANOSECONDS.toMillis(System.nanoTime());
    }

    static void sleep(long milliseconds) {
        try {
            Thread.sleep(milliseconds);
        } catch (InterruptedException interrupted) {
            throw new InterruptException(interrupted);
        }
    }
}
