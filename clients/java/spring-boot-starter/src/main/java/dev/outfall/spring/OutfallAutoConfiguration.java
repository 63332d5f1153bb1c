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

/** Gates every listener, stamps what every producer factory sends, and offers the inbox. */
@AutoConfiguration(afterName = {
    "org.springframework.boot.autoconfigure.jdbc.DataSourceAutoConfiguration",
    "org.springframework.boot.jdbc.autoconfigure.DataSourceAutoConfiguration"
})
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

    @Configuration(proxyBeanMethods = false)
    @ConditionalOnClass(DataSourceUtils.class)
    @ConditionalOnSingleCandidate(DataSource.class)
    static class WithDatabase {
        @Bean
        ListenerInbox outfallInbox(FactoryGates gates, DataSource source) {
            return new ListenerInbox(gates, source);
        }
    }
}
