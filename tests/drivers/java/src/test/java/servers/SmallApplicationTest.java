package servers;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.outfall.kit.Proxies;
import dev.outfall.kit.TestEvent;
import dev.outfall.spring.ListenerInbox;
import dev.outfall.spring.OutfallAutoConfiguration;
import java.sql.Connection;
import java.sql.SQLException;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CopyOnWriteArrayList;
import javax.sql.DataSource;
import org.apache.kafka.clients.admin.MemberDescription;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.core.env.MapPropertySource;
import org.springframework.jdbc.UncategorizedSQLException;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.jdbc.datasource.DataSourceTransactionManager;
import org.springframework.jdbc.datasource.DriverManagerDataSource;
import org.springframework.kafka.config.ConcurrentKafkaListenerContainerFactory;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.listener.ConcurrentMessageListenerContainer;
import org.springframework.kafka.listener.MessageListener;
import org.springframework.kafka.listener.MessageListenerContainer;
import org.springframework.transaction.support.TransactionSynchronizationManager;
import org.springframework.transaction.support.TransactionTemplate;

/** Checks what the starter does for small JDBC applications, which do not inject the inbox. */
class SmallApplicationTest {
    private final String name = Servers.uniqueName();
    private final TestEvent<String, String> cause = Servers.tagged(name, "{}");
    private final AnnotationConfigApplicationContext application = new AnnotationConfigApplicationContext();
    private final ConcurrentKafkaListenerContainerFactory<String, String> containers =
            new ConcurrentKafkaListenerContainerFactory<>();

    @AfterEach
    void stop() {
        application.close();
    }

    private TransactionTemplate start(DataSource source, Map<String, Object> properties) {
        Map<String, Object> config = Servers.consumerConfig(name);
        config.put("client.id", "app");
        containers.setConsumerFactory(new DefaultKafkaConsumerFactory<>(config));
        application.getEnvironment().getPropertySources().addFirst(new MapPropertySource("test", properties));
        application.registerBean(DataSource.class, () -> source);
        application.registerBean(DataSourceTransactionManager.class, () -> new DataSourceTransactionManager(source));
        application.registerBean(ConcurrentKafkaListenerContainerFactory.class, () -> containers);
        application.register(OutfallAutoConfiguration.class);
        application.refresh();
        return new TransactionTemplate(application.getBean(DataSourceTransactionManager.class));
    }

    private void emit() {
        new JdbcTemplate(Servers.POSTGRES).queryForList("SELECT outfall.emit('invoice', ?, 'Made', '{}')", name);
    }

    @Test
    void aListenerAnnouncesItsGateAndKeepsSpringsErrorHandling() throws Exception {
        Servers.createTopics(name);
        Servers.send(name, TestEvent.of("ana", "+1500"));
        Servers.send(name, TestEvent.of("ana", "-900"));
        List<String> calls = new CopyOnWriteArrayList<>();
        MessageListener<String, String> listener = record -> {
            calls.add(record.value());
            if (record.value().equals("+1500")) {
                throw new IllegalStateException();
            }
        };
        try (MockRouteMap routeMap = new MockRouteMap(name, name)) {
            start(Servers.POSTGRES, Map.of("outfall.routes-url", routeMap.url()));
            MessageListenerContainer container = containers.createContainer(name);
            container.setupMessageListener(listener);
            container.start();
            try {
                Servers.await().until(() -> calls.contains("-900"));
                assertEquals(10, calls.indexOf("-900"));
                List<String> clientIds = Servers.ADMIN.describeConsumerGroups(List.of(name)).all().get().get(name)
                        .members().stream().map(MemberDescription::clientId).toList();
                assertEquals(List.of("app-0-outfall-gate[" + name + "]"), clientIds);
            } finally {
                container.stop();
            }
        }
    }

    @Test
    @SuppressWarnings({"deprecation", "removal"})
    void aContainersOwnTransactionIsTaggedAndALateLookupOfTheInboxCounts() throws Exception {
        Servers.createTopics(name);
        Servers.send(name, Servers.tagged("ana", "+1500"));
        Servers.send(name, Servers.tagged("ana", "-900"));
        List<String> calls = new CopyOnWriteArrayList<>();
        MessageListener<String, String> listener = record -> {
            application.getBean(ListenerInbox.class);
            calls.add(record.value());
            emit();
            if (calls.size() == 1) {
                // Spring's default does not retry this exception.
                throw new ClassCastException();
            }
        };
        TransactionTemplate transactions = start(Servers.POSTGRES, Map.of());
        ConcurrentMessageListenerContainer<String, String> container = containers.createContainer(name);
        container.getContainerProperties().setTransactionManager(transactions.getTransactionManager());
        container.setupMessageListener(listener);
        container.start();
        try {
            Servers.await().until(() -> Servers.committedOffset(name, name) == 2);
        } finally {
            container.stop();
        }
        assertEquals(List.of("+1500", "+1500", "-900"), calls);
        assertEquals(List.of(Servers.TAGGED, Servers.TAGGED), Servers.contexts(name));
    }

    @Test
    void aJdbcTransactionIsTaggedAndTheNextIsNot() {
        TransactionTemplate transactions = start(Servers.POSTGRES, Map.of());
        transactions.setIsolationLevel(TransactionTemplate.ISOLATION_REPEATABLE_READ);
        cause.run(record -> transactions.executeWithoutResult(status -> emit()));
        transactions.executeWithoutResult(status -> emit());
        assertEquals(List.of(Servers.TAGGED, ""), Servers.contexts(name));
    }

    @Test
    void taggingCanBeTurnedOff() {
        TransactionTemplate transactions = start(Servers.POSTGRES, Map.of("outfall.tag-transactions", "false"));
        cause.run(record -> transactions.executeWithoutResult(status -> emit()));
        assertEquals(List.of(""), Servers.contexts(name));
    }

    @Test
    void anotherDatabaseIsLeftAlone() {
        DataSource h2 = new DriverManagerDataSource("jdbc:h2:mem:" + name);
        TransactionTemplate transactions = start(h2, Map.of());
        cause.run(record -> {
            Integer one = transactions.execute(status -> new JdbcTemplate(h2).queryForObject("SELECT 1", int.class));
            assertEquals(1, one);
        });
    }

    @Test
    void aTransactionThatCannotBeTaggedFailsAndReleasesItsConnection() {
        DataSource broken = Proxies.proxy(DataSource.class, (self, method, arguments) -> {
            Object result = Proxies.forward(Servers.POSTGRES, method, arguments);
            return result instanceof Connection connection ? refusingToPrepare(connection) : result;
        });
        TransactionTemplate transactions = start(broken, Map.of());
        cause.run(record ->
                assertThrows(UncategorizedSQLException.class, () -> transactions.executeWithoutResult(status -> {})));
        assertTrue(TransactionSynchronizationManager.getResourceMap().isEmpty());
    }

    private static Connection refusingToPrepare(Connection connection) {
        return Proxies.proxy(Connection.class, (self, method, arguments) -> {
            if (method.getName().equals("prepareStatement")) {
                throw new SQLException("planned");
            }
            return Proxies.forward(connection, method, arguments);
        });
    }
}
