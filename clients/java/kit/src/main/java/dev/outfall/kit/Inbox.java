package dev.outfall.kit;

import java.sql.Connection;
import java.sql.SQLException;
import org.apache.kafka.clients.consumer.ConsumerRecord;

/** The inbox alone, for a consumer that has its own loop and its own transactions. */
public final class Inbox {
    private final Tables tables;

    /** For the version that the gate is of. With replays, each deliberate replay is let through once. */
    public Inbox(Gate gate, boolean replays) {
        this(gate.baselineGroup(), gate.sandbox().orElse(null), replays);
    }

    /** The service is the baseline's group, and the sandbox is null for the baseline. */
    public Inbox(String service, String sandbox, boolean replays) {
        tables = new Tables(service, sandbox, replays ? new Options().replays() : new Options());
    }

    /** Whether to do the record's work, which must be in the connection's current transaction. */
    public boolean accept(Connection connection, ConsumerRecord<?, ?> record) throws SQLException {
        if (connection.getAutoCommit()) {
            throw new SQLException("the inbox would commit before the work is done. Open a transaction first.");
        }
        return tables.accept(connection, record);
    }
}
