package dev.outfall.spring;

import dev.outfall.kit.Inbox;
import java.sql.SQLException;
import javax.sql.DataSource;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.springframework.jdbc.UncategorizedSQLException;
import org.springframework.jdbc.datasource.DataSourceUtils;
import org.springframework.kafka.support.KafkaUtils;
import org.springframework.transaction.interceptor.TransactionAspectSupport;
import org.springframework.transaction.support.TransactionSynchronizationManager;

/**
 * Drops duplicate events in a {@code @KafkaListener} method, which must also be annotated {@code
 * @Transactional(rollbackFor = Exception.class)}. The bean exists if the application has one DataSource, or a primary
 * one.
 */
public final class ListenerInbox {
    private final KafkaFactoryPostProcessor gates;
    private final DataSource source;

    ListenerInbox(KafkaFactoryPostProcessor gates, DataSource source) {
        this.gates = gates;
        this.source = source;
    }

    /**
     * Stores the record's id in the listener's transaction, and returns true if the record is new or false if you must
     * drop it. Replays from {@code outfall replay} are dropped.
     */
    public boolean accept(ConsumerRecord<?, ?> record) {
        return accept(record, false);
    }

    /** Like {@link #accept(ConsumerRecord)}. If {@code replays} is true, each replay is accepted once. */
    public boolean accept(ConsumerRecord<?, ?> record, boolean replays) {
        if (!TransactionSynchronizationManager.isActualTransactionActive()
                || !CurrentTransaction.rollsBackOnAnyException()) {
            throw new IllegalStateException("the inbox could commit without the work. "
                    + "Make the listener @Transactional(rollbackFor = Exception.class).");
        } else if (!TransactionSynchronizationManager.hasResource(source)) {
            throw new IllegalStateException("the listener's transaction is not the DataSource's. "
                    + "Name the DataSource's transaction manager in @Transactional.");
        }
        Inbox inbox = new Inbox(gates.gateOf(KafkaUtils.getConsumerGroupId()), replays);
        try {
            // Spring releases the connection when the transaction ends.
            return inbox.accept(DataSourceUtils.getConnection(source), record);
        } catch (SQLException error) {
            throw new UncategorizedSQLException("the inbox", null, error);
        }
    }

    /**
     * Reads the rollback rules of the current {@code @Transactional}, which Spring shows only to subclasses of
     * TransactionAspectSupport. Without {@code rollbackFor}, a checked exception commits the transaction.
     */
    private abstract static class CurrentTransaction extends TransactionAspectSupport {
        static boolean rollsBackOnAnyException() {
            TransactionInfo info = currentTransactionInfo();
            if (info == null || info.getTransactionAttribute() == null) {
                return true;
            }
            return info.getTransactionAttribute().rollbackOn(new Exception());
        }
    }
}
