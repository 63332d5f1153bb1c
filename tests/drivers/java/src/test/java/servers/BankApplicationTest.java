package servers;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static servers.BankApplication.PREFIX;

import ch.qos.logback.classic.Logger;
import ch.qos.logback.classic.spi.ILoggingEvent;
import ch.qos.logback.core.AppenderBase;
import dev.outfall.spring.TransactionalOutbox;
import io.micrometer.observation.Observation;
import io.micrometer.observation.ObservationRegistry;
import io.micrometer.observation.transport.ReceiverContext;
import io.opentelemetry.sdk.trace.data.SpanData;
import jakarta.persistence.EntityManager;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CopyOnWriteArrayList;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import org.slf4j.LoggerFactory;
import org.springframework.boot.SpringApplication;
import org.springframework.context.ConfigurableApplicationContext;
import org.springframework.transaction.IllegalTransactionStateException;
import org.springframework.transaction.support.TransactionTemplate;

/** Checks what the starter does for {@link BankApplication}. Its listeners all work at once, to save time. */
class BankApplicationTest {
    private static final List<String> LOG_LINES = new CopyOnWriteArrayList<>();
    private static ConfigurableApplicationContext application;

    @BeforeAll
    static void start() throws Exception {
        List<String> topics = List.of("plain", "fatal", "own", "kafka", "raw", "wrapped", "batch", "emits");
        Servers.createTopics(topics.stream().map(topic -> PREFIX + topic).toArray(String[]::new));
        application = SpringApplication.run(BankApplication.class,
                "--prefix=" + PREFIX,
                "--spring.main.banner-mode=off",
                "--spring.datasource.url=" + Servers.POSTGRES.getUrl(),
                "--spring.datasource.username=" + Servers.POSTGRES.getUser(),
                "--spring.datasource.password=" + Servers.POSTGRES.getPassword(),
                "--spring.kafka.bootstrap-servers=" + Servers.BROKERS,
                "--spring.kafka.consumer.auto-offset-reset=earliest",
                "--spring.kafka.consumer.fetch-max-wait=20ms",
                "--spring.kafka.listener.observation-enabled=true",
                "--logging.level.org.apache.kafka.clients.consumer=off",
                "--logging.level.org.springframework.kafka=off");
        captureLog();
        for (String topic : topics.subList(0, topics.size() - 1)) {
            Servers.send(PREFIX + topic, Servers.tagged("ana", "+1500"));
            Servers.send(PREFIX + topic, Servers.tagged("ana", "-900"));
        }
    }

    @AfterAll
    static void stop() {
        application.close();
    }

    private static void captureLog() {
        AppenderBase<ILoggingEvent> appender = new AppenderBase<>() {
            @Override
            protected void append(ILoggingEvent line) {
                LOG_LINES.add(line.getFormattedMessage());
            }
        };
        appender.start();
        Logger logger = (Logger) LoggerFactory.getLogger("dev.outfall.spring.Redelivery");
        logger.addAppender(appender);
        logger.setAdditive(false);
    }

    /** Waits until the topic's listener has committed both records, and returns the amounts that it booked. */
    private static List<String> awaitBooked(String topic) {
        Servers.await().until(() -> Servers.committedOffset(topic, topic) == 2);
        return BankApplication.BOOKED.stream()
                .filter(line -> line.startsWith(topic))
                .map(line -> line.substring(topic.length()))
                .toList();
    }

    @ParameterizedTest
    @ValueSource(strings = {"plain", "fatal", "kafka", "raw", "wrapped", "batch"})
    void aFailingDepositIsNeverOvertaken(String listener) {
        String topic = PREFIX + listener;
        assertEquals(List.of("+1500", "-900"), awaitBooked(topic));
        assertTrue(BankApplication.ATTEMPTS.get(topic) > BankApplication.FAILURES);
        assertTrue(LOG_LINES.stream().anyMatch(line -> line.contains(" at " + topic + " [0] @0 failed")));
        assertFalse(LOG_LINES.stream().anyMatch(line -> line.contains("+1500")));
    }

    @Test
    void theApplicationsOwnErrorHandlerWins() {
        assertEquals(List.of("-900"), awaitBooked(PREFIX + "own"));
    }

    @Test
    void aListenerInAKafkaTransactionTagsItsDatabaseTransaction() {
        awaitBooked(PREFIX + "kafka");
        assertEquals(Collections.nCopies(2, Servers.TAGGED), Servers.contexts(PREFIX + "kafka"));
    }

    @Test
    void theBeanPlainSqlAndJpaAllCarryAnObservedListenersContext() throws Exception {
        String account = Servers.uniqueName();
        Servers.send(PREFIX + "emits", Servers.tagged(account, "{}"));
        Servers.await().until(() -> Servers.committedOffset(PREFIX + "emits", PREFIX + "emits") == 1);
        assertEquals(Collections.nCopies(3, Servers.TAGGED), Servers.contexts(account));
        SpanData span = BankApplication.SPANS.getFinishedSpanItems().stream()
                .filter(candidate -> candidate.getName().equals("process " + PREFIX + "emits"))
                .findAny()
                .orElseThrow();
        assertEquals(Servers.PARENT_ID, span.getParentSpanId());
        assertTrue(Servers.outbox(account, "metadata").get(2).contains(span.getSpanId()));
    }

    @Test
    void aRequestThatMicrometerObservesTagsItsTransaction() {
        String account = Servers.uniqueName();
        ReceiverContext<Map<String, String>> request = new ReceiverContext<>(Map::get);
        request.setCarrier(Map.of("traceparent", Servers.TRACEPARENT, "baggage", "routing-key=k7,tenant=acme"));
        Observation.createNotStarted("request", () -> request, application.getBean(ObservationRegistry.class))
                .observe(() -> application.getBean(TransactionTemplate.class).executeWithoutResult(
                        status -> application.getBean(EntityManager.class).persist(new OutboxRow(account))));
        assertEquals(List.of(Servers.TAGGED), Servers.contexts(account));
    }

    @Test
    void theOutboxBeanJoinsTheTransactionAndRefusesToRunWithoutOne() {
        String account = Servers.uniqueName();
        TransactionalOutbox outbox = application.getBean(TransactionalOutbox.class);
        assertThrows(IllegalTransactionStateException.class, () -> outbox.emit("invoice", account, "Made", "{}"));
        application.getBean(TransactionTemplate.class).executeWithoutResult(status -> {
            outbox.emit("invoice", account, "Made", "{}");
            status.setRollbackOnly();
        });
        assertEquals(List.of(), Servers.contexts(account));
    }
}
