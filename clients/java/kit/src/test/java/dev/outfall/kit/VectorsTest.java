package dev.outfall.kit;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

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
import java.util.stream.Stream;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.header.Headers;
import org.apache.kafka.common.header.internals.RecordHeaders;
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
            Headers headers = new RecordHeaders();
            one.getAsJsonArray("headers").forEach(pair -> headers.add(text(pair.getAsJsonArray().get(0)), bytes(pair.getAsJsonArray().get(1))));
            assertEquals(text(one.get("key")), Members.read(headers).get(Members.ROUTING_KEY), text(one.get("name")));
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
