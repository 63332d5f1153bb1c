package dev.outfall.spring;

import dev.outfall.kit.Settings;
import java.util.Locale;
import org.springframework.boot.autoconfigure.AutoConfiguration;
import org.springframework.boot.autoconfigure.condition.ConditionalOnClass;
import org.springframework.context.annotation.Bean;
import org.springframework.core.env.Environment;
import org.springframework.kafka.config.AbstractKafkaListenerContainerFactory;

/** Gates every listener, and stamps what every producer factory sends. */
@AutoConfiguration
@ConditionalOnClass(AbstractKafkaListenerContainerFactory.class)
public class OutfallAutoConfiguration {
    /** Spring makes it. */
    public OutfallAutoConfiguration() {}

    /** OUTFALL_ROUTES_URL may also be the property outfall.routes-url, and so on. */
    @Bean
    static FactoryGates outfallFactoryGates(Environment environment) {
        return new FactoryGates(Settings.from(name -> {
            String property = name.toLowerCase(Locale.ROOT).replaceFirst("_", ".").replace('_', '-');
            return environment.getProperty(name, environment.getProperty(property, ""));
        }));
    }
}
