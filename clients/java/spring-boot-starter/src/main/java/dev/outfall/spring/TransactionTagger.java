package dev.outfall.spring;

import dev.outfall.kit.TransactionContext;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import javax.sql.DataSource;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import org.springframework.beans.BeanWrapper;
import org.springframework.beans.PropertyAccessorFactory;
import org.springframework.beans.factory.config.BeanPostProcessor;
import org.springframework.jdbc.UncategorizedSQLException;
import org.springframework.jdbc.datasource.ConnectionHolder;
import org.springframework.transaction.TransactionExecution;
import org.springframework.transaction.TransactionExecutionListener;
import org.springframework.transaction.support.AbstractPlatformTransactionManager;
import org.springframework.transaction.support.TransactionSynchronization;
import org.springframework.transaction.support.TransactionSynchronizationManager;

/**
 * Gives the current baggage and trace context to each read-write transaction that Spring begins on Postgres. The outbox
 * events that plain SQL or an ORM writes in that transaction then carry them.
 */
final class TransactionTagger implements BeanPostProcessor {
    private static final Logger LOG = LoggerFactory.getLogger(TransactionTagger.class);

    private final List<DataSource> managedSources = new CopyOnWriteArrayList<>();

    @Override
    public Object postProcessAfterInitialization(Object bean, String name) {
        if (bean instanceof AbstractPlatformTransactionManager manager) {
            // The managers for JDBC, JPA and Hibernate all have this property, but no common interface for it.
            BeanWrapper properties = PropertyAccessorFactory.forBeanPropertyAccess(manager);
            if (properties.isReadableProperty("dataSource")
                    && properties.getPropertyValue("dataSource") instanceof DataSource source) {
                managedSources.add(source);
                // The manager's own collection may be immutable, or shared with another manager.
                List<TransactionExecutionListener> listeners =
                        new ArrayList<>(manager.getTransactionExecutionListeners());
                listeners.add(new BeginListener(source));
                manager.setTransactionExecutionListeners(listeners);
            }
        }
        return bean;
    }

    /** Tags a transaction that a listener container began before the record's context was current. */
    void tagOpenTransaction() {
        if (TransactionSynchronizationManager.isActualTransactionActive()
                && !TransactionSynchronizationManager.isCurrentTransactionReadOnly()) {
            managedSources.forEach(TransactionTagger::tag);
        }
    }

    private static void tag(DataSource source) {
        TransactionContext context = TransactionContext.current();
        if (!context.isEmpty()
                && TransactionSynchronizationManager.getResource(source) instanceof ConnectionHolder holder) {
            try {
                context.applyIfSupported(holder.getConnection());
            } catch (SQLException error) {
                throw new UncategorizedSQLException("setting the transaction's routing key and trace", null, error);
            }
        }
    }

    private record BeginListener(DataSource source) implements TransactionExecutionListener {
        @Override
        public void afterBegin(TransactionExecution transaction, Throwable beginFailure) {
            if (beginFailure != null || !transaction.isNewTransaction() || transaction.isReadOnly()) {
                return;
            }
            try {
                tag(source);
            } catch (RuntimeException failure) {
                // If this method threw, Spring would never end the transaction or release its connection.
                LOG.error("the transaction will be rolled back, because its context could not be set", failure);
                preventCommit(transaction, failure);
            }
        }

        private static void preventCommit(TransactionExecution transaction, RuntimeException failure) {
            if (!TransactionSynchronizationManager.isSynchronizationActive()) {
                transaction.setRollbackOnly();
                return;
            }
            TransactionSynchronizationManager.registerSynchronization(new TransactionSynchronization() {
                @Override
                public void beforeCommit(boolean isReadOnly) {
                    throw failure;
                }
            });
        }
    }
}
