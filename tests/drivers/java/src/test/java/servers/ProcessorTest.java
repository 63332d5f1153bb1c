package servers;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.gson.JsonObject;
import dev.outfall.kit.Database;
import dev.outfall.kit.Options;
import dev.outfall.kit.Processor;
import dev.outfall.kit.Settings;
import dev.outfall.kit.TestEvent;
import dev.outfall.kit.Tracing;
import io.opentelemetry.api.common.Attributes;
import io.opentelemetry.api.trace.SpanKind;
import io.opentelemetry.api.trace.StatusCode;
import io.opentelemetry.sdk.OpenTelemetrySdk;
import io.opentelemetry.sdk.testing.exporter.InMemorySpanExporter;
import io.opentelemetry.sdk.trace.SdkTracerProvider;
import io.opentelemetry.sdk.trace.data.SpanData;
import io.opentelemetry.sdk.trace.export.SimpleSpanProcessor;
import java.sql.Connection;
import java.sql.SQLException;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Runs a processor as a sandbox. Its handler emits in plain SQL, and fails on the payload {@code fail}. */
class ProcessorTest {
    /** The name of the service, the topic and the account. */
    private final String name = Servers.uniqueName();
    private final String group = name + ".s1";
    private final List<String> handled = new CopyOnWriteArrayList<>();
    private final InMemorySpanExporter spans = InMemorySpanExporter.create();
    private MockRouteMap routeMap;
    private Processor<String, String> processor;
    private CompletableFuture<Void> running;

    @BeforeEach
    void start() throws Exception {
        SdkTracerProvider provider =
                SdkTracerProvider.builder().addSpanProcessor(SimpleSpanProcessor.create(spans)).build();
        Tracing.use(OpenTelemetrySdk.builder().setTracerProvider(provider).build());
        Servers.createTopics(name, name + ".dead");
        routeMap = new MockRouteMap(name, name);
        Options options = new Options().inbox().guard().attempts(1).deadLetterTopic(name + ".dead");
        Settings settings = new Settings(null, "s1", routeMap.url(), null, Duration.ofSeconds(30));
        processor = new Processor<>(Servers.consumerConfig(name), List.of(name), options, settings);
        running = CompletableFuture.runAsync(() -> processor.runIn(Database.of(Servers.POSTGRES), this::handle));
    }

    @AfterEach
    void stop() throws Exception {
        processor.stop();
        running.get(60, TimeUnit.SECONDS);
        routeMap.close();
        Tracing.use(null);
    }

    private void handle(ConsumerRecord<String, String> record, Connection connection) throws SQLException {
        handled.add(record.value());
        if (record.value().equals("fail")) {
            throw new ArithmeticException("secret");
        }
        connection.createStatement().execute("SELECT outfall.emit('invoice', '" + name + "', 'Booked', '{}')");
    }

    private void awaitCommitted(long offset) {
        Servers.await().until(() -> Servers.committedOffset(group, name) == offset);
    }

    private JsonObject lastReport() {
        return routeMap.reports.get(routeMap.reports.size() - 1);
    }

    @Test
    void aParkedEventRunsInItsOwnTraceAndOnlyOnceWhileReportsFail() throws Exception {
        Servers.send(name, TestEvent.of(name, "first").sequence(1).routingKey("k7"));
        awaitCommitted(1);
        assertEquals(List.of(), routeMap.reports);
        Servers.send(name, Servers.tagged(name, "third").id("e3").sequence(3));
        awaitCommitted(2);
        assertEquals(1, lastReport().get("count").getAsInt());

        routeMap.refusesReports = true;
        Servers.send(name, TestEvent.of(name, "second").sequence(2).routingKey("k7"));
        Servers.await().until(() -> routeMap.refusedReports.get() >= 3);
        routeMap.refusesReports = false;
        Servers.await().until(() -> lastReport().get("count").getAsInt() == 0);
        assertEquals(List.of("first", "second", "third"), handled);

        SpanData span = spans.getFinishedSpanItems().get(2);
        assertEquals("process " + name, span.getName());
        assertEquals(SpanKind.CONSUMER, span.getKind());
        assertEquals(Servers.PARENT_ID, span.getParentSpanId());
        Attributes expected = Attributes.builder()
                .put("messaging.system", "kafka")
                .put("messaging.operation.name", "process")
                .put("messaging.operation.type", "process")
                .put("messaging.destination.name", name)
                .put("messaging.destination.partition.id", "0")
                .put("messaging.kafka.offset", 1)
                .put("messaging.consumer.group.name", group)
                .put("messaging.message.id", "e3")
                .build();
        assertEquals(expected.asMap(), span.getAttributes().asMap());
        assertEquals(Servers.TAGGED, Servers.contexts(name).get(2));
        assertTrue(Servers.outbox(name, "metadata").get(2).contains(span.getSpanId()));
    }

    @Test
    void aDeadLetterIsNotCommittedUntilItIsReported() throws Exception {
        routeMap.refusesReports = true;
        Servers.send(name, Servers.tagged(name, "fail"));
        Servers.await().until(() -> routeMap.refusedReports.get() >= 4);
        assertEquals(0, Servers.committedOffset(group, name));
        routeMap.refusesReports = false;
        awaitCommitted(1);

        assertEquals(List.of("fail"), handled);
        assertEquals(1, lastReport().get("count").getAsInt());
        assertEquals(System.currentTimeMillis(), lastReport().get("as_of").getAsLong() / 1e3, 600_000);
        SpanData span = spans.getFinishedSpanItems().get(0);
        assertEquals(StatusCode.ERROR, span.getStatus().getStatusCode());
        assertTrue(span.getAttributes().asMap().containsValue("java.lang.ArithmeticException"));
        assertFalse(span.toString().contains("secret"));
    }
}
