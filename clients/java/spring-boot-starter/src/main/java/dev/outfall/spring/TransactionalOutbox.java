package dev.outfall.spring;

import dev.outfall.kit.Outbox;
import dev.outfall.kit.OutboxEvent;
import java.sql.Connection;
import java.util.UUID;
import javax.sql.DataSource;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.transaction.IllegalTransactionStateException;
import org.springframework.transaction.support.TransactionSynchronizationManager;

/**
 * Writes outbox events in the current Spring transaction, with the current baggage and trace context. The transaction
 * may be JDBC's or JPA's. The bean exists if the application has one DataSource, or a primary one.
 */
public final class TransactionalOutbox {
    private final DataSource source;
    private final JdbcTemplate jdbc;

    /** Creates the outbox of this database. Call this yourself only for a DataSource that is not the primary one. */
    public TransactionalOutbox(DataSource source) {
        this.source = source;
        jdbc = new JdbcTemplate(source);
    }

    /**
     * Writes a numbered event, and returns its id.
     *
     * @param payload the payload as JSON text, or null for a tombstone
     * @throws IllegalTransactionStateException if the DataSource has no current transaction
     */
    public UUID emit(String aggregateType, String aggregateId, String type, String payload) {
        return emit(new OutboxEvent(aggregateType, aggregateId, type, payload));
    }

    /**
     * Writes the event, and returns its id.
     *
     * @throws IllegalTransactionStateException if the DataSource has no current transaction
     */
    public UUID emit(OutboxEvent event) {
        if (!TransactionSynchronizationManager.isActualTransactionActive()
                || !TransactionSynchronizationManager.hasResource(source)) {
            throw new IllegalTransactionStateException("the event would commit without the work that it describes. "
                    + "Call emit in a @Transactional method that uses the DataSource's transaction manager.");
        }
        return jdbc.execute((Connection connection) -> Outbox.emit(connection, event));
    }
}
