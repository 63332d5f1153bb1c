package dev.outfall.kit;

import java.io.IOException;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.kafka.common.errors.InterruptException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Tells a poll loop which records belong to this version of the consumer.
 *
 * <p>A service has one baseline and any number of sandboxes. Every version reads every record, and its gate lets
 * through only the records that it owns. {@link GatedConsumer} and {@link Processor} open their own gate. For your own
 * loop, see {@link GatedConsumer#wrap}.
 *
 * <p>Decisions use only cached snapshots. A background thread fetches a new snapshot when a record with a routing key
 * is at or above the cached seal, and a failed fetch changes no cached snapshot. Several consumers may share a gate.
 */
public final class Gate implements AutoCloseable {
    private static final Logger LOG = LoggerFactory.getLogger(Gate.class);
    /** How often a sandbox asks whether it has been released. */
    private static final long CHECK_INTERVAL_MS = 500;
    private static final long MIN_BACKOFF_MS = 50;
    private static final long MAX_BACKOFF_MS = 1000;
    /**
     * How long a record waits for a snapshot before its partition is paused. A healthy route map answers well within
     * this time, and waiting is cheaper than pausing.
     */
    private static final long SNAPSHOT_WAIT_MS = 100;
    /** Numbers the default client ids, because Kafka warns if two consumers in one JVM have the same id. */
    private static final AtomicInteger CLIENT_NUMBERS = new AtomicInteger();

    private final Map<String, Snapshot> snapshots = new ConcurrentHashMap<>();
    /** The topics that need a new snapshot. This is also the monitor that all threads wait on. */
    private final Set<String> topicsToFetch = new HashSet<>();
    private final String baselineGroup;
    private final String group;
    private final String sandbox;
    /** Null if no route map is configured, in which case every record passes. */
    private final RouteMapClient client;
    private final Thread refreshThread;
    /** Whether the last fetch failed or took longer than {@link #SNAPSHOT_WAIT_MS}. */
    private volatile boolean isSlow;
    private volatile boolean hasEnded;

    /** What this version of the consumer must do with a record. */
    public enum Decision {
        /** This version owns the record. Handle it. */
        PROCESS,
        /** Another version owns the record. Commit its offset without handling it. */
        SKIP,
        /**
         * The owner is not known yet. Do not handle or commit this record, or any later record of its partition. Ask
         * again later.
         */
        WAIT
    }

    /**
     * Opens the gate for the version that the settings name. In a sandbox, this blocks until the route map confirms the
     * sandbox, for up to {@link Settings#startTimeout}.
     *
     * @param baselineGroup the baseline's consumer group, or null to use {@link Settings#service}
     * @throws SetupException if the settings are invalid, the route map does not confirm the sandbox, or the baseline's
     * group has members without a gate
     */
    public Gate(Settings settings, String baselineGroup) {
        if (settings.routesUrl() == null && settings.sandbox() != null) {
            throw new SetupException(
                    "a sandbox is named, but OUTFALL_ROUTES_URL is not set. Set it, or unset OUTFALL_SANDBOX.");
        }
        String resolvedGroup = baselineGroup == null || baselineGroup.isEmpty() ? settings.service() : baselineGroup;
        if (resolvedGroup == null) {
            throw new SetupException("neither group.id nor OUTFALL_SERVICE is set. Set one.");
        }
        client = settings.routesUrl() == null ? null : new RouteMapClient(settings, resolvedGroup);
        RouteMapClient.Sandbox found = settings.sandbox() == null
                ? null
                : client.resolve(settings.sandbox(), resolvedGroup, settings.startTimeout());
        if (found != null && found.group().equals(resolvedGroup)) {
            throw new SetupException("group.id is the sandbox's own group. Set it to the baseline's group.");
        }
        this.baselineGroup = resolvedGroup;
        group = found == null ? resolvedGroup : found.group();
        sandbox = found == null ? null : found.id();
        refreshThread = client == null ? null : new Thread(this::refreshLoop, "outfall-gate");
        if (refreshThread != null) {
            refreshThread.setDaemon(true);
            refreshThread.start();
        }
    }

    /** Returns the baseline's consumer group, which is also the service name that the inbox uses. */
    public String baselineGroup() {
        return baselineGroup;
    }

    /** Returns the consumer group that this version reads with. A sandbox has its own. */
    public String group() {
        return group;
    }

    /** Returns the sandbox's id, or empty for the baseline. */
    public Optional<String> sandbox() {
        return Optional.ofNullable(sandbox);
    }

    /** Like {@link #overrides(String)}, for a consumer that has no client id of its own. */
    public Map<String, String> overrides() {
        return overrides(null);
    }

    /**
     * Returns the Kafka settings that this version's consumer must have, including its {@code group.id}. If a route map
     * is configured, they include the {@code client.id} from {@link #clientId}. Call this once for each consumer.
     *
     * @param ownClientId the client id that the consumer would have without a gate, or null
     */
    public Map<String, String> overrides(String ownClientId) {
        Map<String, String> overrides = new HashMap<>();
        overrides.put("group.id", group);
        overrides.put("isolation.level", "read_committed");
        if (!passesAll()) {
            overrides.put("client.id", clientId(ownClientId));
        }
        if (sandbox != null) {
            // The route map has set the group's offsets, so the reset applies only to new partitions. Commits are
            // frequent because a release waits for them.
            overrides.put("auto.offset.reset", "earliest");
            overrides.put("auto.commit.interval.ms", "200");
        }
        return Map.copyOf(overrides);
    }

    /**
     * Returns the client id that announces this gate, such as {@code app-outfall-gate[billing]}. The route map refuses
     * a claim while a member of the baseline's group lacks that suffix. Without a route map, the id is unchanged.
     *
     * @param own the client id that the consumer would have without a gate, or null for one like Kafka's default
     */
    public String clientId(String own) {
        if (passesAll()) {
            return own;
        }
        String suffix = "-outfall-gate[" + client.service() + "]";
        if (own == null || own.isBlank()) {
            return "consumer-" + group + "-" + CLIENT_NUMBERS.incrementAndGet() + suffix;
        }
        return own.endsWith(suffix) ? own : own + suffix;
    }

    /** Whether this is a sandbox that has been released and drained. Its consumer must then leave its group. */
    public boolean hasEnded() {
        return hasEnded;
    }

    /**
     * Decides what to do with a record. This never waits for the network. If the cached snapshot does not reach the
     * record, it requests a newer one and returns {@link Decision#WAIT}.
     *
     * @param key the record's routing key, which is not its Kafka key, or null if it has none
     */
    public Decision decide(String topic, int partition, long offset, String key) {
        String owner = passesAll() || key == null
                ? Snapshot.BASELINE
                : snapshots.getOrDefault(topic, Snapshot.EMPTY).owner(partition, offset, key);
        if (owner == null) {
            watch(topic);
            return Decision.WAIT;
        }
        return owner.equals(sandbox == null ? Snapshot.BASELINE : sandbox) ? Decision.PROCESS : Decision.SKIP;
    }

    /**
     * Whether the gate can decide on the record at this offset, whatever its routing key. If not, this requests a newer
     * snapshot. Use it to find out when to resume a paused partition.
     */
    public boolean isSealed(String topic, int partition, long offset) {
        return decide(topic, partition, offset, "") != Decision.WAIT;
    }

    /**
     * Waits up to 100 ms for a requested snapshot to seal the offset. Returns at once if the route map was slow or down
     * at the last request.
     *
     * <p>An interrupt ends the wait without an exception and leaves the flag set, because the caller must first seek
     * back to the records that it holds.
     */
    public void settle(String topic, int partition, long offset) {
        long deadline = Time.nowMs() + SNAPSHOT_WAIT_MS;
        synchronized (topicsToFetch) {
            while (!isSlow && !snapshots.getOrDefault(topic, Snapshot.EMPTY).isSealed(partition, offset)) {
                try {
                    await(deadline - Time.nowMs());
                } catch (InterruptException interrupted) {
                    return;
                }
                isSlow |= Time.nowMs() >= deadline;
            }
        }
    }

    /**
     * Requests a snapshot of the topic in the background. Call this when you subscribe, because the request also tells
     * the route map that the service reads the topic.
     */
    public void watch(String topic) {
        synchronized (topicsToFetch) {
            topicsToFetch.add(topic);
            topicsToFetch.notifyAll();
        }
    }

    /** Ends the gate's background thread. */
    @Override
    public void close() {
        if (refreshThread != null) {
            refreshThread.interrupt();
        }
    }

    /** Like {@link #decide}, but waits up to 100 ms for a newer snapshot before it returns WAIT. */
    Decision decidePatiently(String topic, int partition, long offset, String key) {
        Decision decision = decide(topic, partition, offset, key);
        if (decision != Decision.WAIT) {
            return decision;
        }
        settle(topic, partition, offset);
        return decide(topic, partition, offset, key);
    }

    boolean passesAll() {
        return client == null;
    }

    /** Tells the route map how many events this sandbox has parked. Only a sandbox's gate may call this. */
    void reportParked(InboxStore.ParkedCount parked) throws IOException {
        client.reportParked(sandbox, parked.count(), parked.asOfMicros());
    }

    private void refreshLoop() {
        long backoffMs = 0;
        long checkedAt = Time.nowMs();
        try {
            while (true) {
                List<String> topics = takeTopicsToFetch();
                if (sandbox != null && Time.nowMs() - checkedAt >= CHECK_INTERVAL_MS) {
                    checkForEnd();
                    checkedAt = Time.nowMs();
                }
                List<String> failures = topics.stream().map(this::refresh).filter(Objects::nonNull).toList();
                if (!failures.isEmpty() && backoffMs == 0) {
                    LOG.warn("records with a routing key must wait, because the route map returned no snapshot: {}",
                            failures.get(0));
                } else if (failures.isEmpty() && backoffMs > 0) {
                    LOG.info("the route map is available again");
                }
                backoffMs = failures.isEmpty() ? 0 : Math.min(Math.max(2 * backoffMs, MIN_BACKOFF_MS), MAX_BACKOFF_MS);
                Time.sleep(backoffMs);
            }
        } catch (InterruptException closed) {
            LOG.debug("the gate is closed");
        }
    }

    private List<String> takeTopicsToFetch() {
        synchronized (topicsToFetch) {
            if (topicsToFetch.isEmpty()) {
                await(CHECK_INTERVAL_MS);
            }
            List<String> topics = List.copyOf(topicsToFetch);
            topicsToFetch.clear();
            return topics;
        }
    }

    private void checkForEnd() {
        try {
            if (!hasEnded && client.sandbox(sandbox).hasEnded()) {
                LOG.warn("the sandbox \"{}\" has ended, so this consumer reads no more. Restart it to join a new one.",
                        sandbox);
                hasEnded = true;
            }
        } catch (IOException error) {
            LOG.debug("could not ask about the sandbox: {}", error.getMessage());
        }
    }

    /** Fetches one topic's snapshot, and returns null. After a failure, requests it again and returns the reason. */
    private String refresh(String topic) {
        long startedAt = Time.nowMs();
        String reason = null;
        try {
            Snapshot fresh = client.snapshot(topic);
            // A different store means that the service was reset, which invalidates the older snapshots.
            snapshots.values().removeIf(old -> !old.store().equals(fresh.store()));
            snapshots.put(topic, fresh);
        } catch (IOException error) {
            reason = error.toString();
        }
        synchronized (topicsToFetch) {
            isSlow = reason != null || Time.nowMs() - startedAt > SNAPSHOT_WAIT_MS;
            if (reason != null) {
                topicsToFetch.add(topic);
            }
            topicsToFetch.notifyAll();
        }
        return reason;
    }

    private void await(long milliseconds) {
        try {
            topicsToFetch.wait(Math.max(1, milliseconds));
        } catch (InterruptedException interrupted) {
            throw new InterruptException(interrupted);
        }
    }
}
