package dev.outfall.spring;

import dev.outfall.kit.Inbox;
import java.sql.SQLException;
import javax.sql.DataSource;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.slf4j.LoggerFactory;
import org.springframework.jdbc.UncategorizedSQLException;
import org.springframework.jdbc.datasource.DataSourceUtils;
import org.springframework.kafka.support.KafkaUtils;
import org.springframework.transaction.interceptor.TransactionAspectSupport;
import org.springframework.transaction.support.TransactionSynchronizationManager;

/**
 * Drops duplicate events in a {@code @KafkaListener} method, which must also be annotated {@code
 * @Transactional(rollbackFor = Exception.class)}. The bean exists if the application has one DataSource, or a primary
 * one.
 *
 * <p>Once an application has asked for this bean, none of its listeners skips a record that fails, unless the
 * application has an error handler of its own.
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
            throw misuse("the inbox could commit without the work. "
                    + "Make the listener @Transactional(rollbackFor = Exception.class).");
        } else if (!TransactionSynchronizationManager.hasResource(source)) {
            throw misuse("the listener's transaction is not the DataSource's. "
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

    /** Logs the message too, because the starter's error handler logs no exception's text. */
    private static IllegalStateException misuse(String message) {
        LoggerFactory.getLogger(ListenerInbox.class).error(message);
        return new IllegalStateException(message);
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
