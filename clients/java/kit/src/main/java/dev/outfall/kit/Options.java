package dev.outfall.kit;

import java.time.Duration;
import java.util.Objects;

/**
 * The features and limits of a {@link Processor}. Each method sets one option and returns this object. An invalid value
 * throws a {@link SetupException}.
 */
public final class Options {
    boolean inbox;
    boolean replays;
    boolean guard;
    Integer first = 1;
    OnGap onGap = OnGap.WAIT;
    Duration gapTimeout = Duration.ofSeconds(60);
    int workers = 1;
    int attempts = 5;
    Duration backoff = Duration.ofMillis(100);
    Duration maxBackoff = Duration.ofSeconds(10);
    String deadLetterTopic;
    long maxInFlight = 1000;
    long maxInFlightBytes = 64 << 20;
    long maxParked = 100_000;

    /** What the sequence guard does when a sequence number is still missing after the timeout. */
    public enum OnGap {
        /** Log one warning, and keep waiting. */
        WAIT,
        /** Continue without the missing event. */
        SKIP,
        /** Stop the processor. */
        FAIL
    }

    /** Creates the defaults: one worker and five attempts, without the inbox, the guard or dead letters. */
    public Options() {}

    /** Drops an event whose {@code id} header was already processed. */
    public Options inbox() {
        inbox = true;
        return this;
    }

    /** Lets each replay from {@code outfall replay} through the inbox once. Needs {@link #inbox()}. */
    public Options replays() {
        replays = true;
        return this;
    }

    /** Processes each entity's events in the order of their {@code sequence} header. */
    public Options guard() {
        guard = true;
        return this;
    }

    /**
     * Sets the first sequence number of an entity, which is 1 by default. With null, the guard starts at the first
     * number that arrives, as it always does in a sandbox.
     */
    public Options first(Integer number) {
        first = number == null ? null : (int) require("first", number, 0);
        return this;
    }

    /** Sets how long the guard waits for a missing number, and what it does then. The default is WAIT after 60 s. */
    public Options onGap(OnGap action, Duration timeout) {
        onGap = Objects.requireNonNull(action);
        gapTimeout = require("the gap timeout", timeout);
        return this;
    }

    /** Sets how many events are processed in parallel. Each worker is a thread, and needs its own connection. */
    public Options workers(int count) {
        workers = (int) require("workers", count, 1);
        return this;
    }

    /** Sets how many times the handler is tried for one event. */
    public Options attempts(int count) {
        attempts = (int) require("attempts", count, 1);
        return this;
    }

    /**
     * Sets the first and the longest pause between attempts, 0.1 s and 10 s by default. The pause doubles each time.
     */
    public Options backoff(Duration shortest, Duration longest) {
        backoff = require("backoff", shortest);
        maxBackoff = require("backoff", longest);
        return this;
    }

    /**
     * Sets the topic for events that fail on their last attempt. The topic must exist. Without one, such a failure
     * stops the processor.
     */
    public Options deadLetterTopic(String topic) {
        deadLetterTopic = topic;
        return this;
    }

    /**
     * Limits the records that are read but not finished. Reading pauses at either limit. The defaults are 1,000 records
     * and 64 MiB.
     */
    public Options maxInFlight(long records, long bytes) {
        maxInFlight = require("maxInFlight", records, 1);
        maxInFlightBytes = require("maxInFlight", bytes, 1);
        return this;
    }

    /** Stops the processor if it would park more events than this. The default is 100,000. */
    public Options maxParked(long events) {
        maxParked = require("maxParked", events, 1);
        return this;
    }

    boolean needsDatabase() {
        return inbox || guard || deadLetterTopic != null;
    }

    /** Returns the pause before the next attempt at an event that has failed this many times. */
    long pauseMsAfter(int failures) {
        int doublings = Math.min(failures - 1, 30);
        double pauseMs = Math.scalb((double) backoff.toMillis(), doublings);
        return (long) Math.min(pauseMs, maxBackoff.toMillis());
    }

    private static long require(String name, long value, long minimum) {
        if (value < minimum) {
            throw new SetupException(name + " must be at least " + minimum + ".");
        }
        return value;
    }

    private static Duration require(String name, Duration time) {
        if (time.isNegative() || time.toSeconds() > 1_000_000_000) {
            throw new SetupException(name + " must be between 0 and 1,000,000,000 seconds.");
        }
        return time;
    }
}
