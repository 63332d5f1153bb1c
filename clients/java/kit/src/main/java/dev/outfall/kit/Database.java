package dev.outfall.kit;

import java.sql.Connection;
import java.sql.SQLException;
import javax.sql.DataSource;

/** The application's database, as a source of transactions. */
public interface Database {
    /** What is done in one transaction. */
    @FunctionalInterface
    interface Work<T> {
        /** It neither commits nor closes the connection. */
        T run(Connection connection) throws Exception;
    }

    /** Commits if the work returns, and rolls back if it throws anything. */
    <T> T transact(Work<T> work) throws Exception;

    /** Takes a connection for each transaction, so give it a pool with one for each worker. */
    static Database of(DataSource source) {
        return new Database() {
            @Override
            public <T> T transact(Work<T> work) throws Exception {
                try (Connection connection = source.getConnection()) {
                    connection.setAutoCommit(false);
                    try {
                        T result = work.run(connection);
                        connection.commit();
                        return result;
                    } catch (Exception | Error failure) {
                        try {
                            connection.rollback();
                        } catch (SQLException broken) {
                            failure.addSuppressed(broken);
                        }
                        throw failure;
                    }
                }
            }
        };
    }
}
