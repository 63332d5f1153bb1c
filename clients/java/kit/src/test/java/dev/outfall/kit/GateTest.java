package dev.outfall.kit;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Checks how a gate announces itself, against a mock route map that refuses every sandbox. */
class GateTest {
    private final List<String> requests = new CopyOnWriteArrayList<>();
    private HttpServer server;

    @BeforeEach
    void startRouteMap() throws IOException {
        server = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 0);
        server.createContext("/", exchange -> {
            requests.add(exchange.getRequestURI().toString());
            byte[] reply = "{\"message\": \"a member has no gate\"}".getBytes(StandardCharsets.UTF_8);
            exchange.sendResponseHeaders(409, reply.length);
            exchange.getResponseBody().write(reply);
            exchange.close();
        });
        server.start();
    }

    @AfterEach
    void stopRouteMap() {
        server.stop(0);
    }

    private Settings settings(String sandbox) {
        String url = "http://127.0.0.1:" + server.getAddress().getPort();
        return new Settings("billing", sandbox, url, null, Duration.ofSeconds(5));
    }

    @Test
    void theClientIdNamesTheServiceAndDiffersForEachConsumer() {
        try (Gate gate = new Gate(settings(null), "group")) {
            assertEquals("app-outfall-gate[billing]", gate.overrides("app").get("client.id"));
            assertEquals(gate.clientId("app"), gate.clientId(gate.clientId("app")));
            assertTrue(gate.overrides().get("client.id").endsWith("-outfall-gate[billing]"));
            assertNotEquals(gate.clientId(null), gate.clientId(null));
        }
    }

    @Test
    void aGateWithoutARouteMapDoesNotAnnounceItself() {
        try (Gate gate = new Gate(Settings.from(name -> null), "group")) {
            assertFalse(gate.overrides("app").containsKey("client.id"));
            assertEquals("app", gate.clientId("app"));
        }
    }

    @Test
    void aSandboxFailsAtOnceIfTheBaselineHasNoGate() {
        SetupException refusal = assertThrows(SetupException.class, () -> new Gate(settings("pr-1"), "a b&c"));
        assertEquals("a member has no gate", refusal.getMessage());
        assertEquals(List.of("/v1/services/billing/sandboxes/pr-1?baseline_group=a%20b%26c"), requests);
    }
}
