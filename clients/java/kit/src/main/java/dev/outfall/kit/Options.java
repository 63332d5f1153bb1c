package dev.outfall.kit;

import java.time.Duration;
import java.util.Objects;

/** Which parts a processor has, and their limits. Each method changes one and returns this. */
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

    /** What happens to a gap that outlasts its time-out. */
    public enum OnGap {
        /** Warn, and wait on. */
        WAIT,
        /** Go on without the missing numbers. */
        SKIP,
        /** Stop the processor. */
        FAIL
    }

    /** One worker, five attempts, and nothing else. */
    public Options() {}

    /** Drops an event whose id has been handled. */
    public Options inbox() {
        inbox = true;
        return this;
    }

    /** Lets each deliberate replay through the inbox once. */
    public Options replays() {
        replays = true;
        return this;
    }

    /** Hands out each entity's events in the order of their sequence header. */
    public Options guard() {
        guard = true;
        return this;
    }

    /** An entity's first number. Null: whichever comes first, as always in a sandbox. */
    public Options first(Integer number) {
        first = number == null ? null : (int) require("first", number, 0);
        return this;
    }

    /** By default it waits, and warns after 60 s. */
    public Options onGap(OnGap action, Duration timeout) {
        onGap = Objects.requireNonNull(action);
        gapTimeout = require("the gap's time-out", timeout);
        return this;
    }

    /** How many entities are handled at once. */
    public Options workers(int count) {
        workers = (int) require("workers", count, 1);
        return this;
    }

    /** How often an event is tried. */
    public Options attempts(int count) {
        attempts = (int) require("attempts", count, 1);
        return this;
    }

    /** The pause after the first failure. It doubles with each, up to the longest. */
    public Options backoff(Duration shortest, Duration longest) {
        backoff = require("backoff", shortest);
        maxBackoff = require("backoff", longest);
        return this;
    }

    /** Without one, the last failure stops the processor. */
    public Options deadLetterTopic(String topic) {
        deadLetterTopic = topic;
        return this;
    }

    /** By default 1,000 records and 64 MiB. */
    public Options maxInFlight(long records, long bytes) {
        maxInFlight = require("maxInFlight", records, 1);
        maxInFlightBytes = require("maxInFlight", bytes, 1);
        return this;
    }

    /** By default 100,000. */
    public Options maxParked(long events) {
        maxParked = require("maxParked", events, 1);
        return this;
    }

    boolean needsTables() {
        return inbox || guard || deadLetterTopic != null;
    }

    long pauseMsAfter(int failures) {
        return (long) Math.min(Math.scalb((double) backoff.toMillis(), Math.min(failures - 1, 30)), maxBackoff.toMillis());
    }

    private static long require(String name, long value, long least) {
        if (value < least) {
            throw new SetupException(name + " must be at least " + least + ".");
        }
        return value;
    }

    private static Duration require(String name, Duration time) {
        if (time.isNegative() || time.toSeconds() > 1_000_000_000) {
            throw new SetupException(name + " must not be negative or endless.");
        }
        return time;
    }
}
