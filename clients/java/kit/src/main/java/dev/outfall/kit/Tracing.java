package dev.outfall.kit;

import io.opentelemetry.api.GlobalOpenTelemetry;
import io.opentelemetry.api.OpenTelemetry;
import io.opentelemetry.api.trace.Tracer;
import java.lang.reflect.Field;

/**
 * Chooses the OpenTelemetry instance that records the kit's spans. The default is {@link GlobalOpenTelemetry}.
 *
 * <p>{@code GlobalOpenTelemetry.get()} installs a no-op for good if nothing is registered yet, and the application's
 * own registration then throws. This class therefore calls it only once there is something to get.
 */
public final class Tracing {
    private static final String INSTRUMENTATION_NAME = "dev.outfall.kit";
    /** Whether {@code GlobalOpenTelemetry.get()} finds an SDK without the application registering one. */
    private static final boolean IS_GLOBAL_AUTOMATIC = hasJavaAgent()
            || Boolean.getBoolean("otel.java.global-autoconfigure.enabled")
            || Boolean.parseBoolean(System.getenv("OTEL_JAVA_GLOBAL_AUTOCONFIGURE_ENABLED"));
    /** Where GlobalOpenTelemetry keeps its instance, or null if unknown. Spring Boot 3's version has no isSet(). */
    private static final Field GLOBAL_FIELD = findGlobalField();

    private static volatile OpenTelemetry chosen;

    private Tracing() {}

    /**
     * Records the spans of every consumer in this JVM with this instance. Null returns to the global one. The Spring
     * Boot starter calls this with the application's OpenTelemetry bean.
     */
    public static void use(OpenTelemetry openTelemetry) {
        chosen = openTelemetry;
    }

    /** Returns the kit's tracer, or null if the application has not set OpenTelemetry up. */
    static Tracer tracer() {
        OpenTelemetry openTelemetry = chosen;
        if (openTelemetry != null) {
            return openTelemetry.getTracer(INSTRUMENTATION_NAME);
        }
        return mayReadGlobal() ? GlobalOpenTelemetry.getTracer(INSTRUMENTATION_NAME) : null;
    }

    private static boolean mayReadGlobal() {
        try {
            return IS_GLOBAL_AUTOMATIC || GLOBAL_FIELD == null || GLOBAL_FIELD.get(null) != null;
        } catch (IllegalAccessException hidden) {
            return true;
        }
    }

    private static Field findGlobalField() {
        try {
            Field field = GlobalOpenTelemetry.class.getDeclaredField("globalOpenTelemetry");
            return field.trySetAccessible() ? field : null;
        } catch (NoSuchFieldException renamed) {
            return null;
        }
    }

    private static boolean hasJavaAgent() {
        try {
            Class.forName("io.opentelemetry.javaagent.OpenTelemetryAgent", false, ClassLoader.getSystemClassLoader());
            return true;
        } catch (ClassNotFoundException absent) {
            return false;
        }
    }
}
