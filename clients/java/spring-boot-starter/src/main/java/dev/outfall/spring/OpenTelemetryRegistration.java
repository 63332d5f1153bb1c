package dev.outfall.spring;

import dev.outfall.kit.Tracing;
import io.opentelemetry.api.OpenTelemetry;
import org.springframework.beans.factory.DisposableBean;
import org.springframework.beans.factory.ObjectProvider;
import org.springframework.beans.factory.SmartInitializingSingleton;

/** Makes the kit record its spans with the application's OpenTelemetry bean, which Spring Boot does not make global. */
final class OpenTelemetryRegistration implements SmartInitializingSingleton, DisposableBean {
    private final ObjectProvider<OpenTelemetry> beans;
    private boolean isRegistered;

    OpenTelemetryRegistration(ObjectProvider<OpenTelemetry> beans) {
        this.beans = beans;
    }

    @Override
    public void afterSingletonsInstantiated() {
        beans.ifUnique(openTelemetry -> {
            Tracing.use(openTelemetry);
            isRegistered = true;
        });
    }

    @Override
    public void destroy() {
        if (isRegistered) {
            Tracing.use(null);
        }
    }
}
