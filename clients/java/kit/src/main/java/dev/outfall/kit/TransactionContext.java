package dev.outfall.kit;

import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.Map;

/**
 * The baggage and the trace context that a Postgres transaction adds to its events, as in {@code sql/002_context.sql}.
 * A part that is missing is an empty string. This class is public only for the Spring Boot starter.
 */
public final class TransactionContext {
    private static final String SET_TRACE =
            "SELECT set_config('outfall.traceparent', ?, true), set_config('outfall.tracestate', ?, true)";
    private static final String HAS_SET_BAGGAGE = "EXISTS (SELECT FROM pg_catalog.pg_proc p"
            + " JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace"
            + " WHERE n.nspname = 'outfall' AND p.proname = 'set_baggage' AND has_schema_privilege(n.oid, 'USAGE'))";

    final String baggage;
    final String traceparent;
    final String tracestate;

    private TransactionContext(String baggage, Map<String, String> trace) {
        this.baggage = baggage;
        traceparent = trace.getOrDefault(TraceHeaders.TRACEPARENT, "");
        tracestate = trace.getOrDefault(TraceHeaders.TRACESTATE, "");
    }

    /** Returns the current OpenTelemetry baggage and trace context. */
    public static TransactionContext current() {
        return new TransactionContext(Routing.baggageHeader().orElse(""), TraceHeaders.current());
    }

    /** Whether there is neither baggage nor a trace. */
    public boolean isEmpty() {
        return baggage.isEmpty() && traceparent.isEmpty();
    }

    /**
     * Gives this context to a transaction that may never write an event. The database need not have Outfall's SQL, and
     * a database that is not Postgres is left alone.
     */
    public void applyIfSupported(Connection connection) throws SQLException {
        if (isEmpty() || !"PostgreSQL".equals(connection.getMetaData().getDatabaseProductName())) {
            return;
        }
        requireTransaction(connection);
        boolean hasSetBaggage;
        try (PreparedStatement statement = connection.prepareStatement(SET_TRACE + ", " + HAS_SET_BAGGAGE)) {
            statement.setString(1, traceparent);
            statement.setString(2, tracestate);
            ResultSet row = statement.executeQuery();
            hasSetBaggage = row.next() && row.getBoolean(3);
        }
        if (hasSetBaggage && !baggage.isEmpty()) {
            try (PreparedStatement statement = connection.prepareStatement("SELECT outfall.set_baggage(?)")) {
                statement.setString(1, baggage);
                statement.execute();
            }
        }
    }

    /** Replaces the transaction's context with this one, even if it is empty. The database must have Outfall's SQL. */
    void replace(Connection connection) throws SQLException {
        requireTransaction(connection);
        try (PreparedStatement statement = connection.prepareStatement(SET_TRACE + ", outfall.set_baggage(?)")) {
            statement.setString(1, traceparent);
            statement.setString(2, tracestate);
            statement.setString(3, baggage);
            statement.execute();
        }
    }

    private static void requireTransaction(Connection connection) throws SQLException {
        if (connection.getAutoCommit()) {
            throw new SQLException("the connection is in auto-commit mode, so the routing key and the trace would be "
                    + "gone before the next statement. Open a transaction first.");
        }
    }
}
