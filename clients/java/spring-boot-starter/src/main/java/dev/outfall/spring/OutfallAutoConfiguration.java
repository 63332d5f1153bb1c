package dev.outfall.spring;

import dev.outfall.kit.Settings;
import java.util.Locale;
import javax.sql.DataSource;
import org.springframework.boot.autoconfigure.AutoConfiguration;
import org.springframework.boot.autoconfigure.condition.ConditionalOnClass;
import org.springframework.boot.autoconfigure.condition.ConditionalOnSingleCandidate;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.core.env.Environment;
import org.springframework.jdbc.datasource.DataSourceUtils;
import org.springframework.kafka.config.AbstractKafkaListenerContainerFactory;

/**
 * Adds a gate to every listener, adds the current routing key to every record that a producer factory sends, and
 * provides the {@link ListenerInbox} bean.
 */
@AutoConfiguration(afterName = {
    "org.springframework.boot.autoconfigure.jdbc.DataSourceAutoConfiguration",
    "org.springframework.boot.jdbc.autoconfigure.DataSourceAutoConfiguration"
})
@ConditionalOnClass(AbstractKafkaListenerContainerFactory.class)
public class OutfallAutoConfiguration {
    /** Spring Boot calls this constructor. */
    public OutfallAutoConfiguration() {}

    /** Each variable can also be set as a property, such as {@code outfall.routes-url} for OUTFALL_ROUTES_URL. */
    @Bean
    static KafkaFactoryPostProcessor outfallFactoryGates(Environment environment) {
        return new KafkaFactoryPostProcessor(Settings.from(name -> {
            String property = name.toLowerCase(Locale.ROOT).replaceFirst("_", ".").replace('_', '-');
            return environment.getProperty(name, environment.getProperty(property, ""));
        }));
    }

    @Configuration(proxyBeanMethods = false)
    @ConditionalOnClass(DataSourceUtils.class)
    @ConditionalOnSingleCandidate(DataSource.class)
    static class WithDatabase {
        @Bean
        ListenerInbox outfallInbox(KafkaFactoryPostProcessor gates, DataSource source) {
            return new ListenerInbox(gates, source);
        }
    }
}
