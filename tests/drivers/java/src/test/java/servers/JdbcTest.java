package servers;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.outfall.kit.Outbox;
import dev.outfall.kit.OutboxEvent;
import dev.outfall.kit.Routing;
import dev.outfall.kit.TestEvent;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import org.junit.jupiter.api.Test;
import org.postgresql.ds.PGSimpleDataSource;
import org.springframework.jdbc.core.JdbcTemplate;

/** Checks the kit's ways of writing events over plain JDBC. */
class JdbcTest {
    private final String account = Servers.uniqueName();
    private final TestEvent<String, String> cause = Servers.tagged(account, "{}");
    private final String emitSql = "SELECT outfall.emit('invoice', '" + account + "', 'Made', '{}')";

    @Test
    void emitWritesTheEventWithTheCurrentContext() throws Exception {
        try (Connection connection = Servers.POSTGRES.getConnection()) {
            connection.setAutoCommit(false);
            UUID id = Outbox.emit(connection, "invoice", account, "Made", "{\"cents\": 5}");
            OutboxEvent tombstone = new OutboxEvent("invoice", account, "Gone", null)
                    .withMetadata(Map.of("baggage", "tenant=own"))
                    .unnumbered();
            cause.run(record -> Outbox.emit(connection, tombstone));
            assertEquals(List.of(), Servers.contexts(account));
            connection.commit();
            assertEquals(id.toString(), Servers.outbox(account, "id").get(0));
        }
        assertEquals(List.of("", "tenant=own,routing-key=k7 " + Servers.TRACE_ID), Servers.contexts(account));
        assertEquals(List.of("(5,1,f)", "(,,t)"),
                Servers.outbox(account, "ROW(payload ->> 'cents', sequence, payload IS NULL)"));
    }

    @Test
    void aPayloadThatIsNotJsonStaysOutOfTheError() throws Exception {
        try (Connection connection = Servers.POSTGRES.getConnection()) {
            connection.setAutoCommit(false);
            SQLException error =
                    assertThrows(SQLException.class, () -> Outbox.emit(connection, "invoice", account, "A", "secret"));
            assertTrue(error.getMessage().contains("not JSON"));
            assertFalse(error.getMessage().contains("secret"));
            assertNull(error.getCause());
        }
    }

    @Test
    void autoCommitIsRefusedWhereItWouldLoseSomething() throws Exception {
        try (Connection connection = Routing.tagging(Servers.POSTGRES).getConnection()) {
            cause.run(record -> {
                assertThrows(SQLException.class, () -> Routing.setBaggage(connection));
                assertThrows(SQLException.class, () -> Outbox.emit(connection, "invoice", account, "Made", "{}"));
                assertThrows(SQLException.class, () -> connection.createStatement().execute(emitSql));
                assertTrue(connection.createStatement().execute("SELECT 1"));
            });
        }
        assertEquals(List.of(), Servers.contexts(account));
    }

    @Test
    void setBaggagePassesTheTraceToo() throws Exception {
        try (Connection connection = Servers.POSTGRES.getConnection()) {
            connection.setAutoCommit(false);
            cause.run(record -> Routing.setBaggage(connection));
            connection.createStatement().execute(emitSql);
            connection.commit();
        }
        assertEquals(List.of(Servers.TAGGED), Servers.contexts(account));
    }

    @Test
    void aTaggingDataSourceGivesEachTransactionItsOwnContext() throws Exception {
        try (Connection connection = Routing.tagging(Servers.POSTGRES).getConnection();
                PreparedStatement emit = connection.prepareStatement(emitSql)) {
            connection.setAutoCommit(false);
            for (TestEvent<String, String> event :
                    List.of(cause, TestEvent.of("", ""), TestEvent.of("", "").routingKey("k8"))) {
                event.run(record -> {
                    connection.createStatement().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ");
                    emit.execute();
                    connection.commit();
                });
            }
        }
        assertEquals(List.of(Servers.TAGGED, "", "routing-key=k8"), Servers.contexts(account));
    }

    @Test
    void aDatabaseWithoutOutfallsSqlStillWorks() throws Exception {
        JdbcTemplate admin = new JdbcTemplate(Servers.POSTGRES);
        admin.execute("CREATE DATABASE " + account + " TEMPLATE template0");
        PGSimpleDataSource empty = Servers.postgres();
        empty.setDatabaseName(account);
        try (Connection connection = empty.getConnection()) {
            connection.setAutoCommit(false);
            cause.runIn(connection, (record, same) -> {
                ResultSet row = same.createStatement().executeQuery("SHOW outfall.traceparent");
                row.next();
                assertEquals(Servers.TRACEPARENT, row.getString(1));
            });
            SQLException error =
                    assertThrows(SQLException.class, () -> Outbox.emit(connection, "invoice", account, "Made", "{}"));
            assertTrue(error.getMessage().contains("`outfall sql`"));
        } finally {
            admin.execute("DROP DATABASE " + account + " WITH (FORCE)");
        }
    }
}
