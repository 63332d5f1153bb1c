package dev.outfall.kit;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertNull;

import io.opentelemetry.api.GlobalOpenTelemetry;
import io.opentelemetry.api.OpenTelemetry;
import io.opentelemetry.api.baggage.Baggage;
import io.opentelemetry.api.trace.Span;
import io.opentelemetry.context.Scope;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Optional;
import java.util.stream.Stream;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.junit.jupiter.api.Test;

/** Checks what a handler sees of its record, when no OpenTelemetry SDK is installed. */
class ContextTest {
    private static final String TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-03";

    private static TestEvent<String, String> traced() {
        return TestEvent.of("ana", "{}").header("traceparent", TRACEPARENT).header("tracestate", "a=1,b=2");
    }

    /** Returns the headers of a stamped record that had these names and values. */
    private static List<String> stamped(String... own) {
        ProducerRecord<String, String> record = new ProducerRecord<>("t", "v");
        for (int index = 0; index < own.length; index += 2) {
            record.headers().add(own[index], own[index + 1].getBytes(StandardCharsets.UTF_8));
        }
        return Stream.of(Routing.stamp(record).headers().toArray())
                .map(header -> header.key() + ": " + new String(header.value(), StandardCharsets.UTF_8))
                .toList();
    }

    @Test
    void aTraceIsPassedOnUnchangedEvenWithoutARoutingKey() {
        traced().run(record -> {
            assertEquals(List.of("traceparent: " + TRACEPARENT, "tracestate: a=1,b=2"), stamped("tracestate", "c=3"));
            assertEquals(List.of("traceparent: own"), stamped("traceparent", "own"));
        });
        assertEquals(List.of(), stamped());
    }

    @Test
    void aMalformedTraceparentIsIgnored() {
        for (String malformed : List.of("", "00", "é".repeat(55), TRACEPARENT.replace('a', 'z'), TRACEPARENT + "0")) {
            traced().header("traceparent", malformed).routingKey("k7").run(record -> {
                assertFalse(Span.current().getSpanContext().isValid(), malformed);
                assertEquals(Optional.of("k7"), Routing.key());
            });
        }
    }

    @Test
    void aScopeGivesTheRecordsTraceAndKey() {
        Scope scope = Routing.scope(traced().routingKey("k7").record());
        try (scope) {
            assertEquals(TRACEPARENT, TransactionContext.current().traceparent);
            assertEquals("routing-key=k7", TransactionContext.current().baggage);
        }
    }

    @Test
    void surroundingBaggageStaysButItsRoutingKeyDoesNot() {
        Scope scope = Baggage.builder().put("tenant", "acme").put("routing-key", "old").build().makeCurrent();
        try (scope) {
            traced().run(record -> assertEquals(Optional.of("tenant=acme"), Routing.baggageHeader()));
            traced().routingKey("k7").run(record ->
                    assertEquals(Optional.of("routing-key=k7,tenant=acme"), Routing.baggageHeader()));
        }
    }

    @Test
    void openTelemetryCanBeRegisteredAfterTheFirstRecord() {
        traced().run(record -> assertNull(Tracing.tracer()));
        try {
            GlobalOpenTelemetry.set(OpenTelemetry.noop());
            assertNotNull(Tracing.tracer());
        } finally {
            GlobalOpenTelemetry.resetForTest();
        }
    }

    @Test
    void anEventHasOnlyItsWellFormedHeaders() {
        Event<String, String> event = Event.of(traced().id("e1").type("Opened").sequence(7).record());
        assertEquals(Optional.of("e1"), event.id());
        assertEquals(Optional.of("Opened"), event.type());
        assertEquals(Optional.of(7L), event.sequence());
        for (String malformed : List.of("", "-1", "+1", "1.5", "9".repeat(19))) {
            assertEquals(Optional.empty(), Event.of(traced().header("sequence", malformed).record()).sequence());
        }
        ConsumerRecord<String, String> record = traced().id(null).record();
        record.headers().add("type", new byte[] {-1});
        assertEquals(Optional.empty(), Event.of(record).id());
        assertEquals(Optional.empty(), Event.of(record).type());
    }
}
