package dev.outfall.spring;

import dev.outfall.kit.Inbox;
import java.sql.SQLException;
import javax.sql.DataSource;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.springframework.jdbc.UncategorizedSQLException;
import org.springframework.jdbc.datasource.DataSourceUtils;
import org.springframework.kafka.support.KafkaUtils;
import org.springframework.transaction.support.TransactionSynchronizationManager;

/** The inbox for a listener that is {@code @Transactional}. It is a bean wherever there is one DataSource. */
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
        if (!TransactionSynchronizationManager.isActualTransactionActive()) {
            throw new IllegalStateException("the inbox would commit before the work is done. Make the listener @Transactional.");
        }
        Inbox inbox = new Inbox(gates.of(KafkaUtils.getConsumerGroupId(), record.topic()), replays);
        try {
            // The transaction gives the connection back.
            return inbox.accept(DataSourceUtils.getConnection(source), record);
        } catch (SQLException error) {
            throw new UncategorizedSQLException("the inbox", null, error);
        }
    }
}
