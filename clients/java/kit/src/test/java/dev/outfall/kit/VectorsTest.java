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

/** The cases that every kit must pass. */
class VectorsTest {
    static JsonObject vectors(String name) throws IOException {
        return JsonParser.parseString(Files.readString(Path.of("../../vectors", name + ".json"))).getAsJsonObject();
    }

    static Stream<DynamicTest> each(String name, java.util.function.Consumer<JsonObject> check) throws IOException {
        return vectors(name).getAsJsonArray("cases").asList().stream()
                .map(JsonElement::getAsJsonObject)
                .map(one -> DynamicTest.dynamicTest(text(one.get("name")), () -> check.accept(one)));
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
        return each("headers", one -> {
            Headers headers = headers(one.get("headers"));
            assertEquals(text(one.get("key")), Tag.of(headers).key(), text(one.get("name")));
            if (one.has("baggage")) {
                assertEquals(members(one.get("baggage")), Members.read(headers));
            }
        });
    }

    @TestFactory
    Stream<DynamicTest> baggageIsWrittenWithTheKeyFirst() throws IOException {
        return each("stamps", one -> assertEquals(text(one.get("header")), Members.write(members(one.get("baggage")))));
    }

    @TestFactory
    Stream<DynamicTest> eachBoundaryHasOneOwner() throws IOException {
        JsonObject whole = vectors("decisions").getAsJsonObject("snapshot");
        return each("decisions", one -> {
            String topic = text(one.get("topic"));
            Snapshot snapshot = whole.getAsJsonObject("sealed").has(topic) ? Snapshot.parse(whole.toString(), "billing", topic) : Snapshot.EMPTY;
            assertEquals(text(one.get("owner")), snapshot.owner(one.get("partition").getAsInt(), Long.parseLong(text(one.get("offset"))), text(one.get("key"))));
        });
    }

    @TestFactory
    Stream<DynamicTest> onlyAWholeSnapshotOfTheRightServiceIsUsed() throws IOException {
        return each("replies", one -> {
            if (one.get("is_usable").getAsBoolean()) {
                assertEquals("s", Snapshot.parse(text(one.get("body")), "billing", "orders").store());
            } else {
                assertThrows(RuntimeException.class, () -> Snapshot.parse(text(one.get("body")), "billing", "orders"));
            }
        });
    }

    @TestFactory
    Stream<DynamicTest> theWindowKeepsOrderAndCommitsOnlyWhatIsDone() throws IOException {
        return each("window", one -> {
            Window<String> window = new Window<>(4, 100);
            Map<String, Window.Job<String>> taken = new HashMap<>();
            one.getAsJsonArray("steps").forEach(step -> follow(window, taken, step.getAsJsonArray()));
        });
    }

    static void follow(Window<String> window, Map<String, Window.Job<String>> taken, JsonArray step) {
        IntFunction<TopicPartition> place = at -> new TopicPartition("t", step.get(at).getAsInt());
        switch (text(step.get(0))) {
            case "add" -> window.add(place.apply(2), step.get(3).isJsonNull() ? null : step.get(3).getAsLong(), text(step.get(4)),
                    step.get(5).getAsLong(), text(step.get(1)));
            case "skip" -> window.skip(place.apply(1), step.get(2).getAsLong());
            case "take" -> {
                Window.Job<String> job = window.take(step.get(1).getAsLong());
                assertEquals(text(step.get(2)), job == null ? null : job.task(), step.toString());
                taken.put(text(step.get(2)), job);
            }
            case "finish" -> window.finish(taken.remove(text(step.get(1))));
            case "delay" -> window.delay(taken.remove(text(step.get(1))), step.get(2).getAsLong());
            case "revoke" -> window.revoke(List.of(place.apply(1)));
            case "forget" -> window.forgetRevoked();
            case "offsets" -> {
                Map<String, String> found = new HashMap<>();
                window.offsets().forEach((where, offset) -> found.put(String.valueOf(where.partition()), offset.toString()));
                assertEquals(members(step.get(1)), found);
            }
            case "room" -> assertEquals(step.get(1).getAsBoolean(), window.hasRoom());
            case "running" -> assertEquals(step.get(1).getAsBoolean(), window.isRevokedJobRunning());
            default -> throw new AssertionError(step);
        }
    }

    static Headers headers(JsonElement pairs) {
        Headers headers = new RecordHeaders();
        pairs.getAsJsonArray().forEach(pair -> headers.add(text(pair.getAsJsonArray().get(0)), bytes(pair.getAsJsonArray().get(1))));
        return headers;
    }

    @TestFactory
    Stream<DynamicTest> aDeadLetterHasItsHeadersItsOriginAndTheError() throws IOException {
        return each("letters", one -> {
            var record = new ConsumerRecord<>("orders", 2, 17, 1000, TimestampType.CREATE_TIME, 0, 0, "", "", headers(one.get("headers")), Optional.empty());
            String cause = Letters.causeOf(text(one.get("error")));
            assertEquals(headers(one.get("expected")), Letters.headersFor(record, "billing", text(one.get("sandbox")), 5, cause));
            assertEquals("x".repeat(1000), Letters.causeOf("x".repeat(5000)));
        });
    }

    @Test
    void pausesDoubleUpToTheirLimit() throws IOException {
        for (JsonElement pair : vectors("letters").getAsJsonArray("pauses")) {
            assertEquals(pair.getAsJsonArray().get(1).getAsLong(), new Options().pauseMsAfter(pair.getAsJsonArray().get(0).getAsInt()));
        }
    }

    @Test
    void aConsumerThatWouldGoWrongDoesNotStart() {
        List<String> topics = List.of("t");
        assertThrows(SetupException.class, () -> new GatedConsumer<>(Map.of("group.id", "g", "isolation.level", "read_uncommitted"), topics));
        assertThrows(SetupException.class, () -> new Options().workers(0));
        assertThrows(SetupException.class, () -> new Processor<>(Map.of(), topics, new Options().replays()));
        assertThrows(SetupException.class, () -> new Processor<>(Map.of(), topics, new Options().deadLetterTopic("t")));
        assertThrows(SetupException.class, () -> new Processor<>(Map.of("group.id", "g"), topics, new Options().guard()).run(record -> {}));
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
