package servers;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.atomic.AtomicInteger;

/** A route map on loopback, in which the sandbox {@code s1} owns every record of one topic that has the key k7. */
final class MockRouteMap implements AutoCloseable {
    final List<JsonObject> reports = new CopyOnWriteArrayList<>();
    final AtomicInteger refusedReports = new AtomicInteger();
    volatile boolean refusesReports;

    private final HttpServer server;

    MockRouteMap(String service, String topic) throws IOException {
        String sandbox = "{\"sandbox\": \"s1\", \"group\": \"%s.s1\", \"state\": \"open\"}".formatted(service);
        String snapshot = """
                {"service": "%1$s", "store": "a", "sealed": {"%2$s": {"0": "100"}},
                 "claims": [{"key": "k7", "sandbox": "s1", "start": {"%2$s": {"0": "0"}}, "end": null}]}
                """.formatted(service, topic);
        String root = "/v1/services/" + service;
        server = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 0);
        server.createContext(root + "/snapshot", exchange -> reply(exchange, 200, snapshot));
        server.createContext(root + "/sandboxes/s1", exchange -> reply(exchange, 200, sandbox));
        server.createContext(root + "/sandboxes/s1/parked", this::receiveReport);
        server.start();
    }

    String url() {
        return "http://127.0.0.1:" + server.getAddress().getPort();
    }

    @Override
    public void close() {
        server.stop(0);
    }

    private void receiveReport(HttpExchange exchange) throws IOException {
        String body = new String(exchange.getRequestBody().readAllBytes(), StandardCharsets.UTF_8);
        if (refusesReports || !"application/json".equals(exchange.getRequestHeaders().getFirst("Content-Type"))) {
            refusedReports.incrementAndGet();
            reply(exchange, 503, "{}");
        } else {
            reports.add(JsonParser.parseString(body).getAsJsonObject());
            reply(exchange, 200, "{}");
        }
    }

    private static void reply(HttpExchange exchange, int status, String body) throws IOException {
        byte[] bytes = body.getBytes(StandardCharsets.UTF_8);
        exchange.sendResponseHeaders(status, bytes.length);
        exchange.getResponseBody().write(bytes);
        exchange.close();
    }
}
