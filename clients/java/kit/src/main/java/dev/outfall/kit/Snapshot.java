package dev.outfall.kit;

import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/**
 * The seals and claims of one topic at one moment.
 *
 * <p>A partition's seal is an end offset that the route map has recorded. A claim starts and ends only at the current
 * seal, and the seal only rises. The owner of a record below the seal can therefore never change. All versions of a
 * service agree on that owner, however old their snapshots are.
 *
 * @param store an id that changes when the service is reset
 * @param sealed the seal of each partition. A partition that is not listed did not exist yet, so its offset is 0.
 * @param claims the claims of each routing key
 */
record Snapshot(String store, Map<Integer, Long> sealed, Map<String, List<Claim>> claims) {
    static final String BASELINE = "baseline";
    static final Snapshot EMPTY = new Snapshot("", Map.of(), Map.of());

    /** Assigns the offsets from {@code start} up to {@code end} to a sandbox. An open claim has a null end. */
    record Claim(String sandbox, Map<Integer, Long> start, Map<Integer, Long> end) {
        boolean covers(int partition, long offset) {
            return start.getOrDefault(partition, 0L) <= offset
                    && (end == null || offset < end.getOrDefault(partition, 0L));
        }
    }

    /** Parses the route map's reply. Throws unless it is a complete snapshot of this service and topic. */
    static Snapshot parse(String reply, String service, String topic) {
        JsonObject document = JsonParser.parseString(reply).getAsJsonObject();
        if (!document.get("service").getAsString().equals(service)) {
            throw new IllegalArgumentException("another service");
        }
        Map<String, List<Claim>> claims = new HashMap<>();
        for (JsonElement element : document.getAsJsonArray("claims")) {
            JsonObject claim = element.getAsJsonObject();
            String sandbox = claim.get("sandbox").getAsString();
            JsonObject start = claim.getAsJsonObject("start").getAsJsonObject(topic);
            if (start != null) {
                Map<Integer, Long> end = null;
                if (claim.has("end") && !claim.get("end").isJsonNull()) {
                    JsonObject topicEnd = claim.getAsJsonObject("end").getAsJsonObject(topic);
                    end = topicEnd == null ? Map.of() : offsets(topicEnd);
                }
                String key = claim.get("key").getAsString();
                claims.computeIfAbsent(key, unused -> new ArrayList<>()).add(new Claim(sandbox, offsets(start), end));
            }
        }
        // Put the newest claim first, because most lookups are for recent records.
        claims.values().forEach(Collections::reverse);
        Map<Integer, Long> sealed = offsets(document.getAsJsonObject("sealed").getAsJsonObject(topic));
        return new Snapshot(document.get("store").getAsString(), sealed, claims);
    }

    private static Map<Integer, Long> offsets(JsonObject partitions) {
        Map<Integer, Long> offsets = new HashMap<>();
        partitions.asMap().forEach(
                (partition, offset) -> offsets.put(Integer.valueOf(partition), Long.valueOf(offset.getAsString())));
        return offsets;
    }

    boolean isSealed(int partition, long offset) {
        return offset < sealed.getOrDefault(partition, 0L);
    }

    /** Returns {@link #BASELINE} or a sandbox's id, or null if only a newer snapshot can name the record's owner. */
    String owner(int partition, long offset, String key) {
        if (key == null) {
            return BASELINE;
        } else if (!isSealed(partition, offset)) {
            return null;
        }
        for (Claim claim : claims.getOrDefault(key, List.of())) {
            if (claim.covers(partition, offset)) {
                return claim.sandbox;
            }
        }
        return BASELINE;
    }
}
