package dev.outfall.kit;

import io.opentelemetry.api.baggage.Baggage;
import io.opentelemetry.api.baggage.BaggageBuilder;
import io.opentelemetry.context.Context;
import java.util.Arrays;
import java.util.Map;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.Headers;

/**
 * A record's routing key and OpenTelemetry baggage, either of which may be null.
 *
 * <p>All records of one request have the same baggage, so recent instances are cached by the bytes of their two
 * headers. The cache needs no lock. An instance never changes, so a race for a slot only costs another parse.
 */
record RecordBaggage(byte[] baggageHeader, byte[] keyHeader, String key, Baggage baggage) {
    private static final RecordBaggage NONE = new RecordBaggage(null, null, null, null);
    private static final RecordBaggage[] CACHE = new RecordBaggage[4096];
    private static final int MAX_CACHED_BYTES = 1024;

    static RecordBaggage of(Headers headers) {
        byte[] baggage = null;
        byte[] key = null;
        int baggageHeaders = 0;
        int keyHeaders = 0;
        for (Header header : headers) {
            if (BaggageHeaders.hasName(header, BaggageHeaders.BAGGAGE)) {
                baggageHeaders++;
                baggage = header.value();
            } else if (BaggageHeaders.hasName(header, BaggageHeaders.ROUTING_KEY)) {
                keyHeaders++;
                key = header.value();
            }
        }
        if (baggageHeaders == 0 && keyHeaders == 0) {
            return NONE;
        }
        // The cache compares one value of each header, so a record that repeats a header bypasses it.
        if (baggageHeaders > 1 || keyHeaders > 1 || isTooLargeToCache(baggage) || isTooLargeToCache(key)) {
            return parse(headers, null, null);
        }
        int slot = Arrays.hashCode(baggage == null ? key : baggage) & (CACHE.length - 1);
        RecordBaggage cached = CACHE[slot];
        if (cached == null || !Arrays.equals(cached.baggageHeader, baggage) || !Arrays.equals(cached.keyHeader, key)) {
            cached = parse(headers, baggage == null ? null : baggage.clone(), key == null ? null : key.clone());
            CACHE[slot] = cached;
        }
        return cached;
    }

    /**
     * Returns the context with this baggage added. The context's own members stay, because a tracing library may have
     * read them from other headers. Its routing key does not stay, because only the record says who owns it.
     */
    Context addTo(Context context) {
        Baggage surrounding = Baggage.fromContext(context);
        if (surrounding.isEmpty()) {
            return baggage == null ? context : context.with(baggage);
        }
        BaggageBuilder merged =
                surrounding.toBuilder().remove(BaggageHeaders.ROUTING_KEY).remove(BaggageHeaders.SIGNADOT_KEY);
        if (baggage != null) {
            baggage.forEach((name, entry) -> merged.put(name, entry.getValue()));
        }
        return context.with(merged.build());
    }

    private static boolean isTooLargeToCache(byte[] value) {
        return value != null && value.length > MAX_CACHED_BYTES;
    }

    private static RecordBaggage parse(Headers headers, byte[] baggageHeader, byte[] keyHeader) {
        Map<String, String> members = BaggageHeaders.read(headers);
        BaggageBuilder baggage = Baggage.builder();
        members.forEach(baggage::put);
        String key = members.get(BaggageHeaders.ROUTING_KEY);
        return new RecordBaggage(baggageHeader, keyHeader, key, members.isEmpty() ? null : baggage.build());
    }
}
