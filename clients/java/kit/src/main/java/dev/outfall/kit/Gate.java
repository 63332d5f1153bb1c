package dev.outfall.kit;

import java.io.IOException;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.common.errors.InterruptException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Answers "is this record mine?" from cached snapshots.
 *
 * <p>No call to {@link #decide} waits for the network. A thread fetches a snapshot whenever a tagged record
 * lies beyond the cached seal, and a failed fetch changes nothing. Consumers may share a gate.
 */
public final class Gate implements AutoCloseable {
    private static final Logger LOG = LoggerFactory.getLogger(Gate.class);
    /** How often a sandbox asks whether it has been released. */
    private static final long CHECK_INTERVAL_MS = 500;
    private static final long FIRST_PAUSE_MS = 50;
    private static final long LONGEST_PAUSE_MS = 1000;
    /** A healthy route map answers well within this, which is cheaper than pausing a partition. */
    private static final long PATIENCE_MS = 100;

    private final Map<String, Snapshot> snapshots = new ConcurrentHashMap<>();
    /** Also the lock that both threads wait on. */
    private final Set<String> wanted = new HashSet<>();
    private final String baselineGroup;
    private final String group;
    private final String sandbox;
    /** Null where there is no route map, and every record passes. */
    private final Thread follower;
    private volatile boolean isSlow;
    private volatile boolean hasEnded;

    /** What a version does with a record. */
    public enum Decision {
        /** It is this version's. */
        PROCESS,
        /** It is another version's. Commit it. */
        SKIP,
        /** Neither handle nor commit it, nor any later record of its partition. Ask again. */
        WAIT
    }

    /** The group is the baseline's. A sandbox blocks until the route map has confirmed it. */
    public Gate(Settings settings, String baselineGroup) {
        if (settings.routesUrl() == null && settings.sandbox() != null) {
            throw new SetupException("a sandbox is named, but OUTFALL_ROUTES_URL is not set. Set it, or unset OUTFALL_SANDBOX.");
        }
        String given = baselineGroup == null || baselineGroup.isEmpty() ? settings.service() : baselineGroup;
        if (given == null) {
            throw new SetupException("neither group.id nor OUTFALL_SERVICE is set. Set one.");
        }
        Client client = settings.routesUrl() == null ? null : new Client(settings, given);
        Client.Sandbox found = settings.sandbox() == null ? null : client.resolve(settings.sandbox(), settings.startTimeout());
        if (found != null && found.group().equals(given)) {
            throw new SetupException("group.id is the sandbox's own group. Set it to the baseline's.");
        }
        this.baselineGroup = given;
        String service = Objects.requireNonNullElse(settings.service(), given);
        if (found != null && !service.equals(given)) {
            LOG.warn("the service \"{}\" is not the group \"{}\". Unless the baseline has the same OUTFALL_SERVICE, it handles this sandbox's records too.", service, given);
        }
        group = found == null ? given : found.group();
        sandbox = found == null ? null : found.id();
        follower = client == null ? null : new Thread(() -> follow(client), "outfall-gate");
        if (follower != null) {
            follower.setDaemon(true);
            follower.start();
        }
    }

    /** It names the service's inbox. */
    public String baselineGroup() {
        return baselineGroup;
    }

    /** The sandbox's id, or empty for the baseline. */
    public Optional<String> sandbox() {
        return Optional.ofNullable(sandbox);
    }

    /** The settings that this version's consumer must have, above all its group. */
    public Map<String, String> overrides() {
        // A sandbox's group is pinned, so the reset is only for new partitions. A release waits for its commits.
        return sandbox == null
                ? Map.of("group.id", group, "isolation.level", "read_committed")
                : Map.of("group.id", group, "isolation.level", "read_committed", "auto.offset.reset", "earliest", "auto.commit.interval.ms", "200");
    }

    /** Whether this is a sandbox that has been released and drained. It must leave its group. */
    public boolean hasEnded() {
        return hasEnded;
    }

    /** The key is null for an untagged record. */
    public Decision decide(String topic, int partition, long offset, String key) {
        String owner = follower == null || key == null ? Snapshot.BASELINE : snapshots.getOrDefault(topic, Snapshot.EMPTY).owner(partition, offset, key);
        if (owner == null) {
            watch(topic);
            return Decision.WAIT;
        }
        return owner.equals(sandbox == null ? Snapshot.BASELINE : sandbox) ? Decision.PROCESS : Decision.SKIP;
    }

    /** Whether any record at this offset can be decided. If not, a snapshot is asked for. */
    public boolean isSealed(String topic, int partition, long offset) {
        return decide(topic, partition, offset, "") != Decision.WAIT;
    }

    /**
     * Waits a moment for the offset to be sealed, unless the route map has lately been slow or down. An interrupt
     * ends the wait and stays set, since the caller holds records that it must first put back.
     */
    public void settle(String topic, int partition, long offset) {
        long deadline = now() + PATIENCE_MS;
        synchronized (wanted) {
            while (!isSlow && !snapshots.getOrDefault(topic, Snapshot.EMPTY).isSealed(partition, offset)) {
                try {
                    await(deadline - now());
                } catch (InterruptException flagIsSetAgain) {
                    return;
                }
                isSlow |= now() >= deadline;
            }
        }
    }

    /** Has a snapshot of the topic fetched, which also tells the route map that the service reads it. */
    public void watch(String topic) {
        synchronized (wanted) {
            wanted.add(topic);
            wanted.notifyAll();
        }
    }

    @Override
    public void close() {
        Optional.ofNullable(follower).ifPresent(Thread::interrupt);
    }

    Decision decidePatiently(String topic, int partition, long offset, String key) {
        Decision decision = decide(topic, partition, offset, key);
        if (decision != Decision.WAIT) {
            return decision;
        }
        settle(topic, partition, offset);
        return decide(topic, partition, offset, key);
    }

    boolean passesAll() {
        return follower == null;
    }

    private void follow(Client client) {
        long pause = 0;
        long checkedAt = now();
        try {
            while (true) {
                List<String> topics = takeWanted();
                if (sandbox != null && now() - checkedAt >= CHECK_INTERVAL_MS) {
                    checkForEnd(client);
                    checkedAt = now();
                }
                List<String> failures = topics.stream().map(topic -> refresh(client, topic)).filter(Objects::nonNull).toList();
                if (!failures.isEmpty() && pause == 0) {
                    LOG.warn("tagged records wait, since the route map gave no snapshot: {}", failures.get(0));
                } else if (failures.isEmpty() && pause > 0) {
                    LOG.info("the route map answers again");
                }
                pause = failures.isEmpty() ? 0 : Math.min(Math.max(2 * pause, FIRST_PAUSE_MS), LONGEST_PAUSE_MS);
                Calls.sleep(pause);
            }
        } catch (InterruptException closed) {
            LOG.debug("the gate is closed");
        }
    }

    private List<String> takeWanted() {
        synchronized (wanted) {
            if (wanted.isEmpty()) {
                await(CHECK_INTERVAL_MS);
            }
            List<String> topics = List.copyOf(wanted);
            wanted.clear();
            return topics;
        }
    }

    private void checkForEnd(Client client) {
        try {
            if (!hasEnded && client.sandbox(sandbox).hasEnded()) {
                LOG.warn("the sandbox \"{}\" has ended, so this consumer reads no more. Restart it to join a new one.", sandbox);
                hasEnded = true;
            }
        } catch (IOException unanswered) {
            LOG.debug("could not ask about the sandbox: {}", unanswered.getMessage());
        }
    }

    /** Returns why it failed, or null. */
    private String refresh(Client client, String topic) {
        long began = now();
        String why = null;
        try {
            Snapshot fresh = client.snapshot(topic);
            snapshots.values().removeIf(old -> !old.store().equals(fresh.store()));
            snapshots.put(topic, fresh);
        } catch (IOException error) {
            why = error.toString();
        }
        synchronized (wanted) {
            isSlow = why != null || now() - began > PATIENCE_MS;
            if (why != null) {
                wanted.add(topic);
            }
            wanted.notifyAll();
        }
        return why;
    }

    private void await(long milliseconds) {
        try {
            wanted.wait(Math.max(1, milliseconds));
        } catch (InterruptedException interrupted) {
            throw new InterruptException(interrupted);
        }
    }

    static long now() {
        return TimeUnit.NANOSECONDS.toMillis(System.nanoTime());
    }
}
