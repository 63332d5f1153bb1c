package dev.outfall.spring;

import dev.outfall.kit.Database;
import java.lang.reflect.UndeclaredThrowableException;
import java.sql.SQLException;
import javax.sql.DataSource;
import org.springframework.jdbc.datasource.DataSourceUtils;
import org.springframework.transaction.PlatformTransactionManager;
import org.springframework.transaction.support.TransactionSynchronizationManager;
import org.springframework.transaction.support.TransactionTemplate;

/**
 * Runs a processor's transactions through Spring, so that repositories and {@code @Transactional} methods that the
 * handler calls join them.
 */
public final class SpringDatabase implements Database {
    private final TransactionTemplate template;
    private final DataSource source;

    /** The transaction manager must be the one that manages this data source. */
    public SpringDatabase(PlatformTransactionManager manager, DataSource source) {
        template = new TransactionTemplate(manager);
        this.source = source;
    }

    @Override
    public <T> T transact(Work<T> work) throws Exception {
        try {
            return template.execute(status -> {
                try {
                    if (!TransactionSynchronizationManager.hasResource(source)) {
                        // The SQLSTATE 0A000 makes the processor stop instead of retrying.
                        throw new SQLException(
                                "the transaction manager does not manage this DataSource. Pass the one that does",
                                "0A000");
                    }
                    return work.run(DataSourceUtils.getConnection(source));
                } catch (Exception failure) {
                    throw new UndeclaredThrowableException(failure);
                }
            });
        } catch (UndeclaredThrowableException wrapped) {
            throw (Exception) wrapped.getCause();
        }
    }
}
