package dev.outfall.kit;

import io.opentelemetry.api.baggage.Baggage;
import io.opentelemetry.api.baggage.BaggageBuilder;
import io.opentelemetry.context.Scope;
import java.util.Arrays;
import java.util.Map;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.Headers;

/**
 * A record's routing key and baggage, either of which may be null. The records of one request all have the same, so
 * recent ones are kept by the headers that they come from. Threads may race for a slot, since a tag never changes.
 */
record Tag(byte[] baggageHeader, byte[] keyHeader, String key, Baggage baggage) {
    private static final Tag NONE = new Tag(null, null, null, null);
    private static final Tag[] RECENT = new Tag[4096];
    private static final int MAX_KEPT_BYTES = 1024;

    static Tag of(Headers headers) {
        byte[] baggage = null;
        byte[] key = null;
        int count = 0;
        for (Header header : headers) {
            if (Members.is(header, Members.BAGGAGE)) {
                count += baggage == null ? 1 : 3;
                baggage = header.value();
            } else if (Members.is(header, Members.ROUTING_KEY)) {
                count += key == null ? 1 : 3;
                key = header.value();
            }
        }
        if (count == 0) {
            return NONE;
        } else if (count > 2 || (baggage != null && baggage.length > MAX_KEPT_BYTES) || (key != null && key.length > MAX_KEPT_BYTES)) {
            return make(headers, null, null);
        }
        int slot = Arrays.hashCode(baggage == null ? key : baggage) & (RECENT.length - 1);
        Tag known = RECENT[slot];
        if (known == null || !Arrays.equals(known.baggageHeader, baggage) || !Arrays.equals(known.keyHeader, key)) {
            known = make(headers, baggage == null ? null : baggage.clone(), key == null ? null : key.clone());
            RECENT[slot] = known;
        }
        return known;
    }

    Scope scope() {
        return baggage == null ? Scope.noop() : baggage.makeCurrent();
    }

    private static Tag make(Headers headers, byte[] baggageHeader, byte[] keyHeader) {
        Map<String, String> members = Members.read(headers);
        BaggageBuilder baggage = Baggage.builder();
        members.forEach(baggage::put);
        return new Tag(baggageHeader, keyHeader, members.get(Members.ROUTING_KEY), members.isEmpty() ? null : baggage.build());
    }
}
