package dev.outfall.spring;

import dev.outfall.kit.Settings;
import io.opentelemetry.api.OpenTelemetry;
import java.util.Locale;
import javax.sql.DataSource;
import org.springframework.beans.factory.ObjectProvider;
import org.springframework.boot.autoconfigure.AutoConfiguration;
import org.springframework.boot.autoconfigure.condition.ConditionalOnClass;
import org.springframework.boot.autoconfigure.condition.ConditionalOnProperty;
import org.springframework.boot.autoconfigure.condition.ConditionalOnSingleCandidate;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.context.annotation.Lazy;
import org.springframework.core.env.Environment;
import org.springframework.jdbc.datasource.DataSourceUtils;
import org.springframework.kafka.config.AbstractKafkaListenerContainerFactory;
import org.springframework.transaction.TransactionExecutionListener;

/**
 * Adds a gate and a span to every listener, and the current routing key and trace to every transaction and every sent
 * record. It also provides the {@link ListenerInbox} and {@link TransactionalOutbox} beans.
 */
@AutoConfiguration(afterName = {
    "org.springframework.boot.autoconfigure.jdbc.DataSourceAutoConfiguration",
    "org.springframework.boot.jdbc.autoconfigure.DataSourceAutoConfiguration"
})
public class OutfallAutoConfiguration {
    /** Spring Boot calls this constructor. */
    public OutfallAutoConfiguration() {}

    @Bean
    OpenTelemetryRegistration outfallOpenTelemetryRegistration(ObjectProvider<OpenTelemetry> beans) {
        return new OpenTelemetryRegistration(beans);
    }

    @Configuration(proxyBeanMethods = false)
    @ConditionalOnClass(AbstractKafkaListenerContainerFactory.class)
    static class WithKafka {
        /** Each variable can also be set as a property, such as {@code outfall.routes-url} for OUTFALL_ROUTES_URL. */
        @Bean
        static KafkaFactoryPostProcessor outfallFactoryGates(
                Environment environment, ObjectProvider<TransactionTagger> taggers) {
            Settings settings = Settings.from(name -> {
                String property = name.toLowerCase(Locale.ROOT).replaceFirst("_", ".").replace('_', '-');
                return environment.getProperty(name, environment.getProperty(property, ""));
            });
            TransactionTagger tagger = taggers.getIfAvailable();
            return new KafkaFactoryPostProcessor(settings, tagger == null ? () -> {} : tagger::tagOpenTransaction);
        }
    }

    @Configuration(proxyBeanMethods = false)
    @ConditionalOnClass({DataSourceUtils.class, TransactionExecutionListener.class})
    @ConditionalOnProperty(name = "outfall.tag-transactions", matchIfMissing = true)
    static class WithTransactions {
        @Bean
        static TransactionTagger outfallTransactionTagger() {
            return new TransactionTagger();
        }
    }

    @Configuration(proxyBeanMethods = false)
    @ConditionalOnClass(DataSourceUtils.class)
    @ConditionalOnSingleCandidate(DataSource.class)
    static class WithDatabase {
        @Bean
        TransactionalOutbox outfallOutbox(DataSource source) {
            return new TransactionalOutbox(source);
        }
    }

    @Configuration(proxyBeanMethods = false)
    @ConditionalOnClass({AbstractKafkaListenerContainerFactory.class, DataSourceUtils.class})
    @ConditionalOnSingleCandidate(DataSource.class)
    static class WithKafkaAndDatabase {
        @Bean
        static InboxErrorDefaults outfallInboxErrorDefaults() {
            return new InboxErrorDefaults();
        }

        /** The bean is lazy, so that its creation shows that the application uses the inbox. */
        @Bean
        @Lazy
        ListenerInbox outfallInbox(KafkaFactoryPostProcessor gates, InboxErrorDefaults errors, DataSource source) {
            errors.noteInboxUsed();
            return new ListenerInbox(gates, source);
        }
    }
}
