package dev.outfall.kit;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.net.HttpURLConnection;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Function;

/** The HTTP client with which a gate talks to the route map. Several threads may use it at once. */
final class RouteMapClient {
    private static final int TIMEOUT_MS = 5000;
    private static final int RETRY_PAUSE_MS = 250;
    private static final int MAX_REPLY_BYTES = 64 << 20;
    private static final int MAX_MESSAGE_CHARS = 2000;

    /** The route map's instances. */
    private final List<String> urls = new ArrayList<>();
    /** The index of the instance that gets the requests, until one fails. */
    private final AtomicInteger currentUrl = new AtomicInteger();
    private final String service;
    private final String token;

    record Sandbox(String id, String group, String state) {
        boolean hasEnded() {
            return state.equals("closing") || state.equals("released");
        }
    }

    /** A reply whose status is not 200. */
    private static final class StatusException extends IOException {
        private static final long serialVersionUID = 1;

        private final int status;
        private final String explanation;

        StatusException(int status, String explanation) {
            super(("status " + status + " " + explanation).strip());
            this.status = status;
            this.explanation = explanation;
        }
    }

    RouteMapClient(Settings settings, String group) {
        for (String url : settings.routesUrl().split(",", -1)) {
            if (!url.strip().matches("(?i)https?://[^@?\\s]+")) {
                throw new SetupException("OUTFALL_ROUTES_URL is not a URL. Write it like http://routes:8084.");
            }
            urls.add(url.strip().replaceAll("/+$", ""));
        }
        service = Objects.requireNonNullElse(settings.service(), group);
        token = settings.token();
        if (token != null && !token.matches("[!-~]+")) {
            throw new SetupException("OUTFALL_API_TOKEN must be printable ASCII without spaces.");
        }
    }

    String service() {
        return service;
    }

    Snapshot snapshot(String topic) throws IOException {
        String path = "snapshot?topic=" + BaggageHeaders.escape(topic);
        return request(path, null, reply -> Snapshot.parse(reply, service, topic));
    }

    Sandbox sandbox(String name) throws IOException {
        return request(sandboxPath(name), null, RouteMapClient::parseSandbox);
    }

    /** Reports how many events the sandbox had parked at this time of its database's clock. */
    void reportParked(String sandbox, long count, long asOfMicros) throws IOException {
        JsonObject report = new JsonObject();
        report.addProperty("count", count);
        report.addProperty("as_of", asOfMicros);
        try {
            request(sandboxPath(sandbox) + "/parked", report, reply -> reply);
        } catch (IOException error) {
            throw new IOException("could not report the parked events to the route map: " + error.getMessage(), error);
        }
    }

    /**
     * Waits until the sandbox with this name or id is open or draining.
     *
     * <p>A sandbox may be created shortly after its consumer starts, so this retries until the timeout. It fails at
     * once for the id of a sandbox that has ended, because ids are never reused. It also fails at once if the
     * baseline's group has members without a gate, because they would handle the sandbox's records too.
     */
    Sandbox resolve(String name, String baselineGroup, Duration timeout) {
        String path = sandboxPath(name) + "?baseline_group=" + BaggageHeaders.escape(baselineGroup);
        long deadline = System.nanoTime() + timeout.toNanos();
        while (true) {
            String reason;
            boolean isPermanent = false;
            try {
                Sandbox found = request(path, null, RouteMapClient::parseSandbox);
                if (found.state.equals("open") || found.state.equals("draining")) {
                    return found;
                }
                reason = "it is " + found.state;
                isPermanent = found.hasEnded() && found.id.equals(name);
            } catch (StatusException refused) {
                if (refused.status == HttpURLConnection.HTTP_CONFLICT && !refused.explanation.isEmpty()) {
                    throw new SetupException(refused.explanation);
                }
                reason = refused.getMessage();
            } catch (IOException error) {
                reason = error.getMessage();
            }
            if (isPermanent || System.nanoTime() - deadline >= 0) {
                throw new SetupException("cannot run as the sandbox \"" + name + "\" of \"" + service + "\": "
                        + reason + ". See `outfall sandbox list`.");
            }
            Time.sleep(RETRY_PAUSE_MS);
        }
    }

    private static String sandboxPath(String name) {
        return "sandboxes/" + BaggageHeaders.escape(name);
    }

    private static Sandbox parseSandbox(String reply) {
        JsonObject found = JsonParser.parseString(reply).getAsJsonObject();
        return new Sandbox(
                found.get("sandbox").getAsString(), found.get("group").getAsString(), found.get("state").getAsString());
    }

    /**
     * Requests a path of this service, with POST if there is content. After any failure, the next request goes to the
     * next instance.
     */
    private <T> T request(String path, JsonObject content, Function<String, T> parse) throws IOException {
        int index = currentUrl.get();
        try {
            URI url = URI.create(urls.get(index) + "/v1/services/" + BaggageHeaders.escape(service) + "/" + path);
            HttpURLConnection connection = (HttpURLConnection) url.toURL().openConnection(java.net.Proxy.NO_PROXY);
            connection.setConnectTimeout(TIMEOUT_MS);
            connection.setReadTimeout(TIMEOUT_MS);
            connection.setInstanceFollowRedirects(false);
            if (token != null) {
                connection.setRequestProperty("Authorization", "Bearer " + token);
            }
            if (content != null) {
                post(connection, content);
            }
            int status = connection.getResponseCode();
            try (InputStream stream = status == 200 ? connection.getInputStream() : connection.getErrorStream()) {
                String body =
                        stream == null ? "" : new String(stream.readNBytes(MAX_REPLY_BYTES), StandardCharsets.UTF_8);
                if (status != 200) {
                    throw new StatusException(status, errorMessage(body));
                }
                return parse.apply(body);
            }
        } catch (IOException | RuntimeException error) {
            currentUrl.compareAndSet(index, (index + 1) % urls.size());
            if (error instanceof IOException ioError) {
                throw ioError;
            }
            throw new IOException("the reply is malformed, or does not match the request");
        }
    }

    private static void post(HttpURLConnection connection, JsonObject content) throws IOException {
        connection.setRequestMethod("POST");
        connection.setRequestProperty("Content-Type", "application/json");
        connection.setDoOutput(true);
        try (OutputStream stream = connection.getOutputStream()) {
            stream.write(content.toString().getBytes(StandardCharsets.UTF_8));
        }
    }

    private static String errorMessage(String body) {
        try {
            String message = JsonParser.parseString(body).getAsJsonObject().get("message").getAsString();
            return message.substring(0, Math.min(message.length(), MAX_MESSAGE_CHARS)).replaceAll("\\p{Cntrl}", " ");
        } catch (RuntimeException notJson) {
            return "";
        }
    }
}
