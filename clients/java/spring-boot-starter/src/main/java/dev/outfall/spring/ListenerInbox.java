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

/** For a listener that is {@code @Transactional(rollbackFor = Exception.class)}. It is a bean wherever there is one DataSource. */
public final class ListenerInbox {
    private final FactoryGates gates;
    private final DataSource source;

    ListenerInbox(FactoryGates gates, DataSource source) {
        this.gates = gates;
        this.source = source;
    }

    /** Whether to do the record's work, which must be in the current transaction. Replays are dropped. */
    public boolean accept(ConsumerRecord<?, ?> record) {
        return accept(record, false);
    }

    /** With replays, each deliberate replay is let through once. */
    public boolean accept(ConsumerRecord<?, ?> record, boolean replays) {
        if (!TransactionSynchronizationManager.isActualTransactionActive() || !Declared.rollsBackOnAnyException()) {
            throw new IllegalStateException(
                    "the inbox could commit without the work. Make the listener @Transactional(rollbackFor = Exception.class).");
        } else if (!TransactionSynchronizationManager.hasResource(source)) {
            throw new IllegalStateException("the listener's transaction is not the DataSource's. Name that one's manager in @Transactional.");
        }
        Inbox inbox = new Inbox(gates.of(KafkaUtils.getConsumerGroupId()), replays);
        try {
            // The transaction gives the connection back.
            return inbox.accept(DataSourceUtils.getConnection(source), record);
        } catch (SQLException error) {
            throw new UncategorizedSQLException("the inbox", null, error);
        }
    }

    /** Spring shows the current annotation only to subclasses. A plain one commits on a checked exception. */
    private abstract static class Declared extends TransactionAspectSupport {
        static boolean rollsBackOnAnyException() {
            TransactionInfo info = currentTransactionInfo();
            return info == null || info.getTransactionAttribute() == null || info.getTransactionAttribute().rollbackOn(new Exception());
        }
    }
}
