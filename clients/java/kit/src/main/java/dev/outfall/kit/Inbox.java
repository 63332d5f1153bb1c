package dev.outfall.kit;

import java.sql.Connection;
import java.sql.SQLException;
import org.apache.kafka.clients.consumer.ConsumerRecord;

/**
 * Drops duplicate events, for a consumer that has its own poll loop and transactions. It stores the id of each event in
 * the table {@code outfall.inbox} of the consumer's database.
 */
public final class Inbox {
    private final InboxStore store;

    /**
     * Creates the inbox of the gate's service and version.
     *
     * @param replays whether to accept each replay from {@code outfall replay} once, instead of dropping it
     */
    public Inbox(Gate gate, boolean replays) {
        this(gate.baselineGroup(), gate.sandbox().orElse(null), replays);
    }

    /**
     * Creates an inbox without a gate.
     *
     * @param service the baseline's consumer group
     * @param sandbox the sandbox's id, or null for the baseline
     * @param replays whether to accept each replay from {@code outfall replay} once, instead of dropping it
     */
    public Inbox(String service, String sandbox, boolean replays) {
        store = new InboxStore(service, sandbox, replays ? new Options().replays() : new Options());
    }

    /**
     * Stores the record's id, and returns true if the record is new or false if you must drop it. Do the record's work
     * in the same transaction, so that the id and the work commit together.
     *
     * @throws SQLException if the query fails, or the connection is in auto-commit mode
     */
    public boolean accept(Connection connection, ConsumerRecord<?, ?> record) throws SQLException {
        if (connection.getAutoCommit()) {
            throw new SQLException("the inbox would commit before the work is done. Open a transaction first.");
        }
        return store.accept(connection, record);
    }
}
