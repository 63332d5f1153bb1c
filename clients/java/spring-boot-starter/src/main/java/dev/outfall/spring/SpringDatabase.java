package dev.outfall.spring;

import dev.outfall.kit.Database;
import java.lang.reflect.UndeclaredThrowableException;
import java.sql.SQLException;
import javax.sql.DataSource;
import org.springframework.jdbc.datasource.DataSourceUtils;
import org.springframework.transaction.PlatformTransactionManager;
import org.springframework.transaction.support.TransactionSynchronizationManager;
import org.springframework.transaction.support.TransactionTemplate;

/** A processor's transactions as Spring's own, which repositories and {@code @Transactional} methods join. */
public final class SpringDatabase implements Database {
    private final TransactionTemplate template;
    private final DataSource source;

    /** The manager must be the source's. */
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
                        throw new SQLException("the transaction manager is not this DataSource's. Give the two that belong together", "0A000");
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
