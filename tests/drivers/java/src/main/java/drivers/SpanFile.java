package drivers;

import com.google.gson.Gson;
import com.google.gson.JsonObject;
import io.opentelemetry.api.OpenTelemetry;
import io.opentelemetry.api.trace.StatusCode;
import io.opentelemetry.sdk.OpenTelemetrySdk;
import io.opentelemetry.sdk.common.CompletableResultCode;
import io.opentelemetry.sdk.trace.SdkTracerProvider;
import io.opentelemetry.sdk.trace.data.SpanData;
import io.opentelemetry.sdk.trace.export.SimpleSpanProcessor;
import io.opentelemetry.sdk.trace.export.SpanExporter;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.Collection;
import java.util.Optional;

/** Appends one JSON line for each ended span to the file that DRIVER_SPANS names. */
final class SpanFile implements SpanExporter {
    private static final Gson GSON = new Gson();

    private final Path path;

    private SpanFile(Path path) {
        this.path = path;
    }

    /** Returns an SDK that exports to the file, or empty if DRIVER_SPANS is not set. */
    static Optional<OpenTelemetry> sdkFromEnv() {
        return Optional.ofNullable(System.getenv("DRIVER_SPANS")).map(file -> {
            SdkTracerProvider provider = SdkTracerProvider.builder()
                    .addSpanProcessor(SimpleSpanProcessor.create(new SpanFile(Path.of(file))))
                    .build();
            return OpenTelemetrySdk.builder().setTracerProvider(provider).build();
        });
    }

    @Override
    public synchronized CompletableResultCode export(Collection<SpanData> spans) {
        try {
            for (SpanData span : spans) {
                Files.writeString(path, toJson(span) + "\n", StandardOpenOption.CREATE, StandardOpenOption.APPEND);
            }
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
        return CompletableResultCode.ofSuccess();
    }

    @Override
    public CompletableResultCode flush() {
        return CompletableResultCode.ofSuccess();
    }

    @Override
    public CompletableResultCode shutdown() {
        return CompletableResultCode.ofSuccess();
    }

    private static JsonObject toJson(SpanData span) {
        JsonObject attributes = new JsonObject();
        span.getAttributes().forEach((key, value) -> attributes.add(key.getKey(), GSON.toJsonTree(value)));
        JsonObject line = new JsonObject();
        line.addProperty("name", span.getName());
        line.addProperty("kind", span.getKind().name());
        line.addProperty("trace_id", span.getTraceId());
        line.addProperty("span_id", span.getSpanId());
        line.addProperty("parent_id", span.getParentSpanContext().isValid() ? span.getParentSpanId() : null);
        line.addProperty("is_error", span.getStatus().getStatusCode() == StatusCode.ERROR);
        line.add("attributes", attributes);
        return line;
    }
}
