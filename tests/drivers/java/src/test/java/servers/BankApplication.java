package servers;

import dev.outfall.spring.ListenerInbox;
import dev.outfall.spring.TransactionalOutbox;
import io.micrometer.observation.Observation;
import io.micrometer.observation.ObservationRegistry;
import io.opentelemetry.sdk.testing.exporter.InMemorySpanExporter;
import io.opentelemetry.sdk.trace.SpanProcessor;
import io.opentelemetry.sdk.trace.export.SimpleSpanProcessor;
import jakarta.persistence.EntityManager;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.serialization.Deserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.context.annotation.Import;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.config.ConcurrentKafkaListenerContainerFactory;
import org.springframework.kafka.core.ConsumerFactory;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.kafka.support.serializer.ErrorHandlingDeserializer;
import org.springframework.kafka.transaction.KafkaTransactionManager;
import org.springframework.transaction.annotation.Transactional;
import org.springframework.util.backoff.FixedBackOff;

/** An application with JPA, Micrometer Tracing and the inbox. Each listener has its own topic and group. */
@Configuration(proxyBeanMethods = false)
@EnableAutoConfiguration
@Import(BankApplication.Listeners.class)
class BankApplication {
    /** The start of every topic's name. */
    static final String PREFIX = Servers.uniqueName() + ".";
    static final InMemorySpanExporter SPANS = InMemorySpanExporter.create();
    /** For each topic, how often the amount +1500 was tried. */
    static final Map<String, Integer> ATTEMPTS = new ConcurrentHashMap<>();
    /** The topic and the amount of each record that a listener finished. */
    static final List<String> BOOKED = new CopyOnWriteArrayList<>();
    /** Spring's default error handler gives up after ten attempts. */
    static final int FAILURES = 10;

    private static void failAtFirst(String topic, String amount) {
        if (amount.equals("+1500") && ATTEMPTS.merge(topic, 1, Integer::sum) <= FAILURES) {
            // Spring does not even retry a ClassCastException.
            throw topic.endsWith("fatal") ? new ClassCastException(amount) : new IllegalStateException(amount);
        }
    }

    private static ConcurrentKafkaListenerContainerFactory<Object, Object> factory(
            ConsumerFactory<Object, Object> consumers) {
        ConcurrentKafkaListenerContainerFactory<Object, Object> factory =
                new ConcurrentKafkaListenerContainerFactory<>();
        factory.setConsumerFactory(consumers);
        return factory;
    }

    @Bean
    SpanProcessor spanProcessor() {
        return SimpleSpanProcessor.create(SPANS);
    }

    @Bean
    DefaultKafkaProducerFactory<Object, Object> producers() {
        return new DefaultKafkaProducerFactory<>(Map.of(
                "bootstrap.servers", Servers.BROKERS,
                "transactional.id", PREFIX,
                "key.serializer", StringSerializer.class,
                "value.serializer", StringSerializer.class));
    }

    @Bean
    ConcurrentKafkaListenerContainerFactory<Object, Object> inKafkaTransaction(
            ConsumerFactory<Object, Object> consumers, DefaultKafkaProducerFactory<Object, Object> producers) {
        ConcurrentKafkaListenerContainerFactory<Object, Object> factory = factory(consumers);
        factory.getContainerProperties().setKafkaAwareTransactionManager(new KafkaTransactionManager<>(producers));
        return factory;
    }

    @Bean
    ConcurrentKafkaListenerContainerFactory<Object, Object> skipping(ConsumerFactory<Object, Object> consumers) {
        ConcurrentKafkaListenerContainerFactory<Object, Object> factory = factory(consumers);
        factory.setCommonErrorHandler(new DefaultErrorHandler((record, error) -> {}, new FixedBackOff(0, 0)));
        return factory;
    }

    /** Fails at first on the amount +1500. */
    public static final class FailingDeserializer implements Deserializer<String> {
        @Override
        public String deserialize(String topic, byte[] bytes) {
            String amount = new String(bytes, StandardCharsets.UTF_8);
            failAtFirst(topic, amount);
            return amount;
        }
    }

    static class Listeners {
        private static final String FAILING = "servers.BankApplication$FailingDeserializer";

        private final ListenerInbox inbox;
        private final TransactionalOutbox outbox;
        private final JdbcTemplate jdbc;
        private final EntityManager entities;
        private final ObservationRegistry observations;

        Listeners(ListenerInbox inbox, TransactionalOutbox outbox, JdbcTemplate jdbc, EntityManager entities,
                ObservationRegistry observations) {
            this.inbox = inbox;
            this.outbox = outbox;
            this.jdbc = jdbc;
            this.entities = entities;
            this.observations = observations;
        }

        @KafkaListener(id = "${prefix}plain", topics = "${prefix}plain")
        @KafkaListener(id = "${prefix}fatal", topics = "${prefix}fatal")
        @KafkaListener(id = "${prefix}own", topics = "${prefix}own", containerFactory = "skipping")
        @KafkaListener(id = "${prefix}kafka", topics = "${prefix}kafka", containerFactory = "inKafkaTransaction")
        @KafkaListener(id = "${prefix}raw", topics = "${prefix}raw", properties = "value.deserializer=" + FAILING)
        @KafkaListener(id = "${prefix}wrapped", topics = "${prefix}wrapped", properties = {
            "value.deserializer=org.springframework.kafka.support.serializer.ErrorHandlingDeserializer",
            ErrorHandlingDeserializer.VALUE_DESERIALIZER_CLASS + "=" + FAILING
        })
        @Transactional(rollbackFor = Exception.class)
        public void book(ConsumerRecord<String, String> record) {
            if (inbox.accept(record)) {
                failAtFirst(record.topic(), record.value());
                jdbc.queryForList("SELECT outfall.emit('invoice', ?, 'Booked', '{}')", record.topic());
                BOOKED.add(record.topic() + record.value());
            }
        }

        @KafkaListener(id = "${prefix}batch", topics = "${prefix}batch", batch = "true")
        @Transactional(rollbackFor = Exception.class)
        public void bookAll(List<ConsumerRecord<String, String>> records) {
            records.forEach(this::book);
        }

        @KafkaListener(id = "${prefix}emits", topics = "${prefix}emits")
        @Transactional
        public void emitInEveryWay(ConsumerRecord<String, String> record) {
            Observation.createNotStarted("inner", observations).observe(() -> {
                outbox.emit("invoice", record.key(), "Made", "{}");
            });
            jdbc.queryForList("SELECT outfall.emit('invoice', ?, 'Made', '{}')", record.key());
            entities.persist(new OutboxRow(record.key()));
        }
    }
}
