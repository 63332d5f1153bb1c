package dev.outfall.kit;

import io.opentelemetry.api.trace.propagation.W3CTraceContextPropagator;
import io.opentelemetry.context.Context;
import io.opentelemetry.context.propagation.TextMapGetter;
import io.opentelemetry.context.propagation.TextMapPropagator;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.Headers;

/**
 * Reads and writes the W3C trace context.
 *
 * <p>The application's own propagator is not used. It does nothing if no SDK is installed, and it may be set to a
 * format that Outfall does not carry.
 */
final class TraceHeaders {
    static final String TRACEPARENT = "traceparent";
    static final String TRACESTATE = "tracestate";
    private static final TextMapPropagator PROPAGATOR = W3CTraceContextPropagator.getInstance();
    private static final TextMapGetter<Headers> GETTER = new TextMapGetter<>() {
        @Override
        public Iterable<String> keys(Headers headers) {
            return List.of(TRACEPARENT, TRACESTATE);
        }

        @Override
        public String get(Headers headers, String name) {
            return lastValue(headers, name);
        }
    };

    private TraceHeaders() {}

    /** Returns the context with the record's span in it, or unchanged if the record has no valid traceparent. */
    static Context read(Context context, Headers headers) {
        return PROPAGATOR.extract(context, headers, GETTER);
    }

    /** Returns the traceparent and the tracestate of the current span, by name. Either may be missing. */
    static Map<String, String> current() {
        Map<String, String> values = new TreeMap<>();
        PROPAGATOR.inject(Context.current(), values, Map::put);
        return values;
    }

    static boolean hasTraceparent(Headers headers) {
        return lastValue(headers, TRACEPARENT) != null;
    }

    /** Returns the last value of the header that is not empty, or null. */
    private static String lastValue(Headers headers, String name) {
        byte[] value = null;
        for (Header header : headers) {
            if (BaggageHeaders.hasName(header, name) && header.value() != null && header.value().length > 0) {
                value = header.value();
            }
        }
        return value == null ? null : new String(value, StandardCharsets.ISO_8859_1);
    }
}
