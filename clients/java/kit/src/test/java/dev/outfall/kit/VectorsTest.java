package dev.outfall.kit;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import io.opentelemetry.api.baggage.Baggage;
import io.opentelemetry.context.Scope;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.function.IntFunction;
import java.util.stream.Stream;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.header.Headers;
import org.apache.kafka.common.header.internals.RecordHeaders;
import org.apache.kafka.common.record.TimestampType;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestFactory;

/** Runs the shared cases in {@code clients/vectors/}, which every kit must pass, and checks the setup errors. */
class VectorsTest {
    static JsonObject vectors(String name) throws IOException {
        return JsonParser.parseString(Files.readString(Path.of("../../vectors", name + ".json"))).getAsJsonObject();
    }

    static Stream<DynamicTest> forEachCase(String name, java.util.function.Consumer<JsonObject> check)
            throws IOException {
        return vectors(name).getAsJsonArray("cases").asList().stream()
                .map(JsonElement::getAsJsonObject)
                .map(testCase -> DynamicTest.dynamicTest(text(testCase.get("name")), () -> check.accept(testCase)));
    }

    static String text(JsonElement value) {
        return value.isJsonNull() ? null : value.getAsString();
    }

    static byte[] bytes(JsonElement value) {
        if (value.isJsonObject()) {
            return HexFormat.of().parseHex(text(value.getAsJsonObject().get("hex")));
        }
        return value.isJsonNull() ? null : text(value).getBytes(StandardCharsets.UTF_8);
    }

    static Map<String, String> members(JsonElement object) {
        Map<String, String> members = new HashMap<>();
        object.getAsJsonObject().asMap().forEach((name, value) -> members.put(name, text(value)));
        return members;
    }

    @TestFactory
    Stream<DynamicTest> headersGiveTheKeyAndTheBaggage() throws IOException {
        return forEachCase("headers", testCase -> {
            Headers headers = headers(testCase.get("headers"));
            assertEquals(text(testCase.get("key")), RecordBaggage.of(headers).key(), text(testCase.get("name")));
            if (testCase.has("baggage")) {
                assertEquals(members(testCase.get("baggage")), BaggageHeaders.read(headers));
            }
        });
    }

    @TestFactory
    Stream<DynamicTest> baggageIsWrittenWithTheKeyFirst() throws IOException {
        return forEachCase("stamps", testCase ->
                assertEquals(text(testCase.get("header")), BaggageHeaders.write(members(testCase.get("baggage")))));
    }

    @TestFactory
    Stream<DynamicTest> eachBoundaryHasOneOwner() throws IOException {
        JsonObject document = vectors("decisions").getAsJsonObject("snapshot");
        return forEachCase("decisions", testCase -> {
            String topic = text(testCase.get("topic"));
            Snapshot snapshot = document.getAsJsonObject("sealed").has(topic)
                    ? Snapshot.parse(document.toString(), "billing", topic)
                    : Snapshot.EMPTY;
            int partition = testCase.get("partition").getAsInt();
            long offset = Long.parseLong(text(testCase.get("offset")));
            assertEquals(text(testCase.get("owner")), snapshot.owner(partition, offset, text(testCase.get("key"))));
        });
    }

    @TestFactory
    Stream<DynamicTest> onlyAWholeSnapshotOfTheRightServiceIsUsed() throws IOException {
        return forEachCase("replies", testCase -> {
            if (testCase.get("is_usable").getAsBoolean()) {
                assertEquals("s", Snapshot.parse(text(testCase.get("body")), "billing", "orders").store());
            } else {
                assertThrows(
                        RuntimeException.class, () -> Snapshot.parse(text(testCase.get("body")), "billing", "orders"));
            }
        });
    }

    @TestFactory
    Stream<DynamicTest> theWindowKeepsOrderAndCommitsOnlyWhatIsDone() throws IOException {
        return forEachCase("window", testCase -> {
            Window<String> window = new Window<>(4, 100);
            Map<String, Window.Job<String>> taken = new HashMap<>();
            testCase.getAsJsonArray("steps").forEach(step -> applyStep(window, taken, step.getAsJsonArray()));
        });
    }

    static void applyStep(Window<String> window, Map<String, Window.Job<String>> taken, JsonArray step) {
        IntFunction<TopicPartition> partitionAt = index -> new TopicPartition("t", step.get(index).getAsInt());
        switch (text(step.get(0))) {
            case "add" -> {
                Long offset = step.get(3).isJsonNull() ? null : step.get(3).getAsLong();
                window.add(partitionAt.apply(2), offset, text(step.get(4)), step.get(5).getAsLong(), text(step.get(1)));
            }
            case "skip" -> window.skip(partitionAt.apply(1), step.get(2).getAsLong());
            case "take" -> {
                Window.Job<String> job = window.take(step.get(1).getAsLong());
                assertEquals(text(step.get(2)), job == null ? null : job.task(), step.toString());
                taken.put(text(step.get(2)), job);
            }
            case "finish" -> window.finish(taken.remove(text(step.get(1))));
            case "delay" -> window.delay(taken.remove(text(step.get(1))), step.get(2).getAsLong());
            case "revoke" -> window.revoke(List.of(partitionAt.apply(1)));
            case "forget" -> window.forgetRevoked();
            case "offsets" -> {
                Map<String, String> found = new HashMap<>();
                window.offsets().forEach(
                        (partition, offset) -> found.put(String.valueOf(partition.partition()), offset.toString()));
                assertEquals(members(step.get(1)), found);
            }
            case "room" -> assertEquals(step.get(1).getAsBoolean(), window.hasRoom());
            case "running" -> assertEquals(step.get(1).getAsBoolean(), window.isRevokedJobRunning());
            default -> throw new AssertionError(step);
        }
    }

    static Headers headers(JsonElement pairs) {
        Headers headers = new RecordHeaders();
        pairs.getAsJsonArray().forEach(
                pair -> headers.add(text(pair.getAsJsonArray().get(0)), bytes(pair.getAsJsonArray().get(1))));
        return headers;
    }

    @TestFactory
    Stream<DynamicTest> aDeadLetterHasItsHeadersItsOriginAndTheError() throws IOException {
        return forEachCase("letters", testCase -> {
            var record = new ConsumerRecord<>("orders", 2, 17, 1000, TimestampType.CREATE_TIME, 0, 0, "", "",
                    headers(testCase.get("headers")), Optional.empty());
            String cause = DeadLetterProducer.sanitizeCause(text(testCase.get("error")));
            assertEquals(headers(testCase.get("expected")),
                    DeadLetterProducer.deadLetterHeaders(record, "billing", text(testCase.get("sandbox")), 5, cause));
            assertEquals("x".repeat(1000), DeadLetterProducer.sanitizeCause("x".repeat(5000)));
        });
    }

    @Test
    void pausesDoubleUpToTheirLimit() throws IOException {
        for (JsonElement pair : vectors("letters").getAsJsonArray("pauses")) {
            assertEquals(pair.getAsJsonArray().get(1).getAsLong(),
                    new Options().pauseMsAfter(pair.getAsJsonArray().get(0).getAsInt()));
        }
    }

    @Test
    void aConsumerThatWouldGoWrongDoesNotStart() {
        List<String> topics = List.of("t");
        assertThrows(SetupException.class, () ->
                new GatedConsumer<>(Map.of("group.id", "g", "isolation.level", "read_uncommitted"), topics));
        assertThrows(SetupException.class, () -> new Options().workers(0));
        assertThrows(SetupException.class, () -> new Processor<>(Map.of(), topics, new Options().replays()));
        assertThrows(SetupException.class, () -> new Processor<>(Map.of(), topics, new Options().deadLetterTopic("t")));
        assertThrows(SetupException.class, () ->
                new Processor<>(Map.of("group.id", "g"), topics, new Options().guard()).run(record -> {}));
    }

    static List<String> stamp(String baggage) {
        ProducerRecord<String, String> record = new ProducerRecord<>("t", "v");
        record.headers().add("baggage", baggage.getBytes(StandardCharsets.UTF_8));
        return Stream.of(Routing.stamp(record).headers().toArray())
                .map(header -> header.key() + ": " + new String(header.value(), StandardCharsets.UTF_8))
                .toList();
    }

    @Test
    void aRecordIsStampedUnlessItHasAKeyOfItsOwn() {
        assertEquals(List.of("baggage: own=1"), stamp("own=1"));
        Scope scope = Baggage.builder().put("sd-routing-key", "k7").build().makeCurrent();
        try (scope) {
            assertEquals(List.of("routing-key: k7", "baggage: routing-key=k7,own=1,sd-routing-key=k7"), stamp("own=1"));
            assertEquals(List.of("baggage: routing-key=mine"), stamp("routing-key=mine"));
        }
    }
}
