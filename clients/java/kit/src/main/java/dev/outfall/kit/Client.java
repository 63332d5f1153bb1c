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

/** The two questions that a gate asks of the route map. */
final class Client {
    private static final int TIMEOUT_MS = 5000;
    private static final int RETRY_PAUSE_MS = 250;
    private static final int MAX_REPLY_BYTES = 64 << 20;

    /** The first is the one to ask. One that fails goes to the back. */
    private final List<String> urls = new ArrayList<>();
    private final String service;
    private final String token;

    record Sandbox(String id, String group, String state) {
        boolean hasEnded() {
            return state.equals("closing") || state.equals("released");
        }
    }

    Client(Settings settings, String group) {
        for (String url : settings.routesUrl().split(",", -1)) {
            if (!url.strip().matches("(?i)https?://[^@?\\s]+")) {
                throw new SetupException("OUTFALL_ROUTES_URL is not a URL. Write it like http://routes:8084.");
            }
            urls.add(url.strip().replaceAll("/+$", ""));
        }
        service = Objects.requireNonNullElse(settings.service(), group);
        token = settings.token();
        if (token != null && !token.matches("[!-~]+")) {
            throw new SetupException("OUTFALL_API_TOKEN is not one word of ASCII.");
        }
    }

    Snapshot snapshot(String topic) throws IOException {
        return get("snapshot?topic=" + Members.escape(topic), reply -> Snapshot.parse(reply, service, topic));
    }

    Sandbox sandbox(String name) throws IOException {
        return get("sandboxes/" + Members.escape(name), reply -> {
            JsonObject found = JsonParser.parseString(reply).getAsJsonObject();
            return new Sandbox(found.get("sandbox").getAsString(), found.get("group").getAsString(), found.get("state").getAsString());
        });
    }

    /** A name may be claimed a moment after its consumer starts. An id that has ended never comes back. */
    Sandbox resolve(String name, Duration timeout) {
        long deadline = System.nanoTime() + timeout.toNanos();
        while (true) {
            String why;
            boolean isFinal = false;
            try {
                Sandbox found = sandbox(name);
                if (found.state.equals("open") || found.state.equals("draining")) {
                    return found;
                }
                why = "it is " + found.state;
                isFinal = found.hasEnded() && found.id.equals(name);
            } catch (IOException error) {
                why = error.getMessage();
            }
            if (isFinal || System.nanoTime() - deadline >= 0) {
                throw new SetupException("cannot run as the sandbox \"" + name + "\" of \"" + service + "\": " + why + ". See `outfall sandbox list`.");
            }
            Calls.sleep(RETRY_PAUSE_MS);
        }
    }

    private <T> T get(String path, Function<String, T> parse) throws IOException {
        try {
            URI url = URI.create(urls.get(0) + "/v1/services/" + Members.escape(service) + "/" + path);
            HttpURLConnection connection = (HttpURLConnection) url.toURL().openConnection(java.net.Proxy.NO_PROXY);
            connection.setConnectTimeout(TIMEOUT_MS);
            connection.setReadTimeout(TIMEOUT_MS);
            connection.setInstanceFollowRedirects(false);
            if (token != null) {
                connection.setRequestProperty("Authorization", "Bearer " + token);
            }
            int status = connection.getResponseCode();
            try (InputStream stream = status == 200 ? connection.getInputStream() : connection.getErrorStream()) {
                String body = stream == null ? "" : new String(stream.readNBytes(MAX_REPLY_BYTES), StandardCharsets.UTF_8);
                if (status != 200) {
                    throw new IOException("status " + status + " " + message(body));
                }
                return parse.apply(body);
            }
        } catch (IOException | RuntimeException error) {
            Collections.rotate(urls, -1);
            throw error instanceof IOException failed ? failed : new IOException("the reply is not what was asked for");
        }
    }

    private static String message(String body) {
        try {
            return JsonParser.parseString(body).getAsJsonObject().get("message").toString();
        } catch (RuntimeException notOurs) {
            return "";
        }
    }
}
