package dev.outfall.kit;

import com.google.gson.Gson;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.Objects;
import java.util.UUID;

/** Writes events to {@code outfall.outbox} in the caller's transaction, with the current baggage and trace context. */
public final class Outbox {
    private static final String EMIT =
            "SELECT outfall.emit(?, ?, ?, ?::text::jsonb, outfall.merge_context(?::text::jsonb, ?, ?, ?), ?)";
    private static final Gson GSON = new Gson();

    private Outbox() {}

    /**
     * Writes a numbered event, and returns its id.
     *
     * @param payload the payload as JSON text, or null for a tombstone
     * @throws SQLException if the query fails, or the connection is in auto-commit mode
     */
    public static UUID emit(Connection connection, String aggregateType, String aggregateId, String type,
            String payload) throws SQLException {
        return emit(connection, new OutboxEvent(aggregateType, aggregateId, type, payload));
    }

    /**
     * Writes the event, and returns its id.
     *
     * @throws SQLException if the query fails, or the connection is in auto-commit mode
     */
    public static UUID emit(Connection connection, OutboxEvent event) throws SQLException {
        if (connection.getAutoCommit()) {
            throw new SQLException("the connection is in auto-commit mode, so the event would commit without the work "
                    + "that it describes. Open a transaction first.");
        }
        TransactionContext context = TransactionContext.current();
        try (PreparedStatement statement = connection.prepareStatement(EMIT)) {
            statement.setString(1, event.aggregateType());
            statement.setString(2, event.aggregateId());
            statement.setString(3, event.type());
            statement.setString(4, event.payload());
            statement.setString(5, event.metadata() == null ? null : GSON.toJson(event.metadata()));
            statement.setString(6, context.baggage);
            statement.setString(7, context.traceparent);
            statement.setString(8, context.tracestate);
            statement.setBoolean(9, event.isNumbered());
            ResultSet row = statement.executeQuery();
            row.next();
            return UUID.fromString(row.getString(1));
        } catch (SQLException error) {
            throw explain(error);
        }
    }

    private static SQLException explain(SQLException error) {
        String state = Objects.requireNonNullElse(error.getSQLState(), "");
        return switch (state) {
            // The original error is dropped, because Postgres quotes the payload in it.
            case "22P02", "22P05" -> new SQLException(
                    "the event is not JSON that Postgres can store. Pass the payload as JSON text without \\u0000.",
                    state);
            case "3F000", "42883" -> new SQLException(
                    "this database lacks Outfall's current SQL functions. Apply what `outfall sql` prints.",
                    state, error);
            default -> error;
        };
    }
}
