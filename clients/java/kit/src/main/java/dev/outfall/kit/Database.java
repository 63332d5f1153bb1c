package dev.outfall.kit;

import java.sql.Connection;
import java.sql.SQLException;
import javax.sql.DataSource;

/** Runs a processor's transactions on the application's database. See {@link #of} for plain JDBC. */
public interface Database {
    /** The work of one transaction. */
    @FunctionalInterface
    interface Work<T> {
        /** Does the work. It must not commit or close the connection. */
        T run(Connection connection) throws Exception;
    }

    /** Runs the work in a new transaction. Commits if the work returns, and rolls back if it throws anything. */
    <T> T transact(Work<T> work) throws Exception;

    /** Returns a database that borrows a connection for each transaction. Pass a pool with one for each worker. */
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
                        } catch (SQLException rollbackFailure) {
                            failure.addSuppressed(rollbackFailure);
                        }
                        throw failure;
                    }
                }
            }
        };
    }
}
