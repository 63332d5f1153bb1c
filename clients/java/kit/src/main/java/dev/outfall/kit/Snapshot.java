package dev.outfall.kit;

import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/**
 * Who owns the records of one topic.
 *
 * <p>The route map places the ends of a claim only at its seal, and the seal only rises. So what a snapshot
 * says of an offset below its seal is final, and all versions agree, however old their snapshots are. A
 * partition that is not listed did not exist yet, so it stood at zero.
 */
record Snapshot(String store, Map<Integer, Long> sealed, Map<String, List<Claim>> claims) {
    static final String BASELINE = "baseline";
    static final Snapshot EMPTY = new Snapshot("", Map.of(), Map.of());

    /** {@code end} is null while it is open. */
    record Claim(String sandbox, Map<Integer, Long> start, Map<Integer, Long> end) {}

    /** Throws unless the reply is a whole snapshot of this service and topic. */
    static Snapshot parse(String reply, String service, String topic) {
        JsonObject found = JsonParser.parseString(reply).getAsJsonObject();
        if (!found.get("service").getAsString().equals(service)) {
            throw new IllegalArgumentException("another service");
        }
        Map<String, List<Claim>> claims = new HashMap<>();
        for (JsonElement element : found.getAsJsonArray("claims")) {
            JsonObject claim = element.getAsJsonObject();
            String sandbox = claim.get("sandbox").getAsString();
            JsonObject start = claim.getAsJsonObject("start").getAsJsonObject(topic);
            if (start != null) {
                Map<Integer, Long> end = null;
                if (claim.has("end") && !claim.get("end").isJsonNull()) {
                    end = offsets(Objects.requireNonNullElse(claim.getAsJsonObject("end").getAsJsonObject(topic), new JsonObject()));
                }
                claims.computeIfAbsent(claim.get("key").getAsString(), key -> new ArrayList<>()).add(new Claim(sandbox, offsets(start), end));
            }
        }
        // The newest first, since most records are new.
        claims.values().forEach(Collections::reverse);
        return new Snapshot(found.get("store").getAsString(), offsets(found.getAsJsonObject("sealed").getAsJsonObject(topic)), claims);
    }

    private static Map<Integer, Long> offsets(JsonObject partitions) {
        Map<Integer, Long> offsets = new HashMap<>();
        partitions.asMap().forEach((partition, offset) -> offsets.put(Integer.valueOf(partition), Long.valueOf(offset.getAsString())));
        return offsets;
    }

    boolean isSealed(int partition, long offset) {
        return offset < sealed.getOrDefault(partition, 0L);
    }

    /** BASELINE or a sandbox's id. Null: the record is not sealed, and a newer snapshot will tell. */
    String owner(int partition, long offset, String key) {
        if (key == null) {
            return BASELINE;
        } else if (!isSealed(partition, offset)) {
            return null;
        }
        for (Claim claim : claims.getOrDefault(key, List.of())) {
            if (claim.start.getOrDefault(partition, 0L) <= offset && (claim.end == null || offset < claim.end.getOrDefault(partition, 0L))) {
                return claim.sandbox;
            }
        }
        return BASELINE;
    }
}
