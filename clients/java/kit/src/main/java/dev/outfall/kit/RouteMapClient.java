package dev.outfall.kit;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.io.InputStream;
import java.net.HttpURLConnection;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Objects;
import java.util.function.Function;

/** The HTTP client with which a gate fetches snapshots and sandboxes from the route map. */
final class RouteMapClient {
    private static final int TIMEOUT_MS = 5000;
    private static final int RETRY_PAUSE_MS = 250;
    private static final int MAX_REPLY_BYTES = 64 << 20;

    /** The route map's instances. Requests go to the first, and an instance that fails moves to the back. */
    private final List<String> urls = new ArrayList<>();
    private final String service;
    private final String token;

    record Sandbox(String id, String group, String state) {
        boolean hasEnded() {
            return state.equals("closing") || state.equals("released");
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

    Snapshot snapshot(String topic) throws IOException {
        return get("snapshot?topic=" + BaggageHeaders.escape(topic), reply -> Snapshot.parse(reply, service, topic));
    }

    Sandbox sandbox(String name) throws IOException {
        return get("sandboxes/" + BaggageHeaders.escape(name), reply -> {
            JsonObject found = JsonParser.parseString(reply).getAsJsonObject();
            return new Sandbox(found.get("sandbox").getAsString(), found.get("group").getAsString(),
                    found.get("state").getAsString());
        });
    }

    /**
     * Waits until the sandbox with this name or id is open or draining.
     *
     * <p>A sandbox may be created shortly after its consumer starts, so this retries until the timeout. It fails at
     * once for the id of a sandbox that has ended, because ids are never reused.
     */
    Sandbox resolve(String name, Duration timeout) {
        long deadline = System.nanoTime() + timeout.toNanos();
        while (true) {
            String reason;
            boolean isPermanent = false;
            try {
                Sandbox found = sandbox(name);
                if (found.state.equals("open") || found.state.equals("draining")) {
                    return found;
                }
                reason = "it is " + found.state;
                isPermanent = found.hasEnded() && found.id.equals(name);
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

    /** Requests a path of this service. After any failure, the next request goes to the next instance. */
    private <T> T get(String path, Function<String, T> parse) throws IOException {
        try {
            URI url = URI.create(urls.get(0) + "/v1/services/" + BaggageHeaders.escape(service) + "/" + path);
            HttpURLConnection connection = (HttpURLConnection) url.toURL().openConnection(java.net.Proxy.NO_PROXY);
            connection.setConnectTimeout(TIMEOUT_MS);
            connection.setReadTimeout(TIMEOUT_MS);
            connection.setInstanceFollowRedirects(false);
            if (token != null) {
                connection.setRequestProperty("Authorization", "Bearer " + token);
            }
            int status = connection.getResponseCode();
            try (InputStream stream = status == 200 ? connection.getInputStream() : connection.getErrorStream()) {
                String body =
                        stream == null ? "" : new String(stream.readNBytes(MAX_REPLY_BYTES), StandardCharsets.UTF_8);
                if (status != 200) {
                    throw new IOException("status " + status + " " + errorMessage(body));
                }
                return parse.apply(body);
            }
        } catch (IOException | RuntimeException error) {
            Collections.rotate(urls, -1);
            if (error instanceof IOException ioError) {
                throw ioError;
            }
            throw new IOException("the reply is malformed, or does not match the request");
        }
    }

    private static String errorMessage(String body) {
        try {
            return JsonParser.parseString(body).getAsJsonObject().get("message").toString();
        } catch (RuntimeException notJson) {
            return "";
        }
    }
}
