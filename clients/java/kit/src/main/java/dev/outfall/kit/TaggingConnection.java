package dev.outfall.kit;

import java.lang.reflect.InvocationHandler;
import java.lang.reflect.Method;
import java.sql.Connection;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.regex.Pattern;

/**
 * Wraps a connection, and gives each of its transactions the current context. JDBC has no call that begins a
 * transaction, so the context is set just before the transaction's first statement runs.
 */
final class TaggingConnection implements InvocationHandler {
    /** Matches the statements that may have to come before a transaction's first query. */
    private static final Pattern PREAMBLE = Pattern.compile("\\s*(SET|LOCK)\\s", Pattern.CASE_INSENSITIVE);
    private static final Pattern WRITES_EVENT = Pattern.compile(
            "\\boutfall\\.emit|\\bINSERT\\s+INTO\\s+\"?outfall\"?\\.\"?outbox\\b", Pattern.CASE_INSENSITIVE);

    private final Connection inner;
    private boolean isTagged;

    private TaggingConnection(Connection inner) {
        this.inner = inner;
    }

    static Connection wrap(Connection connection) {
        return Proxies.proxy(Connection.class, new TaggingConnection(connection));
    }

    @Override
    public Object invoke(Object self, Method method, Object[] arguments) throws Throwable {
        switch (method.getName()) {
            // A rollback to a savepoint can also undo the context.
            case "commit", "rollback", "setAutoCommit" -> isTagged = false;
            default -> {}
        }
        Object result = Proxies.forward(inner, method, arguments);
        if (Statement.class.isAssignableFrom(method.getReturnType())) {
            return wrapStatement(method.getReturnType(), result, sqlAmong(arguments, ""), self);
        }
        return result;
    }

    private Object wrapStatement(Class<?> type, Object statement, String preparedSql, Object connection) {
        return Proxies.proxy(type, (self, method, arguments) -> {
            if (method.getName().equals("getConnection")) {
                return connection;
            } else if (method.getName().startsWith("execute")) {
                tagBefore(sqlAmong(arguments, preparedSql));
            }
            return Proxies.forward(statement, method, arguments);
        });
    }

    private void tagBefore(String sql) throws SQLException {
        if (isTagged || PREAMBLE.matcher(sql).lookingAt()) {
            return;
        }
        TransactionContext context = TransactionContext.current();
        if (context.isEmpty() || inner.isReadOnly()) {
            return;
        }
        // In auto-commit mode the context cannot be set. That is an error only for a statement that writes an event.
        if (!inner.getAutoCommit() || WRITES_EVENT.matcher(sql).find()) {
            context.applyIfSupported(inner);
            isTagged = true;
        }
    }

    private static String sqlAmong(Object[] arguments, String otherwise) {
        return arguments != null && arguments[0] instanceof String sql ? sql : otherwise;
    }
}
