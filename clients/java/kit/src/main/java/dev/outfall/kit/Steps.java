package dev.outfall.kit;

import io.opentelemetry.context.Scope;
import java.sql.Connection;
import java.sql.SQLException;
import java.util.List;
import java.util.Objects;
import java.util.Optional;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * What one worker does with a task. Each step is one transaction, and a task moves on only once that commits.
 *
 * <p>A failure counts against an event only if its handler was reached, so an outage makes no dead letters.
 */
final class Steps {
    private static final Logger LOG = LoggerFactory.getLogger(Steps.class);
    /** Classes of SQLSTATE that no retry mends. */
    private static final String LASTING = "(0A|22|23|28|3D|3F|42|54|P0)...";

    private final Parts parts;
    private final Processor.TransactionalHandler<byte[], byte[]> handler;
    private boolean hasReachedHandler;

    /** What the workers share. The last three may be null. */
    record Parts(Options options, Gate gate, Crew crew, Database database, Tables tables, Letters letters) {
        /** Throws unless the database can be used. */
        void check() {
            try {
                if (database != null) {
                    database.transact(connection -> tables == null ? null : tables.sweep(connection, List.of(), List.of()));
                }
            } catch (Exception error) {
                throw new SetupException(refusal(error));
            }
        }
    }

    Steps(Parts parts, Processor.TransactionalHandler<byte[], byte[]> handler) {
        this.parts = parts;
        this.handler = handler;
    }

    /** Returns the milliseconds before the task's next step, or null at its end. */
    Long attempt(Task task) {
        hasReachedHandler = false;
        try {
            task.entity = parts.database == null ? step(null, task) : parts.database.transact(connection -> step(connection, task));
        } catch (Exception | StackOverflowError | AssertionError error) {
            return hasReachedHandler ? count(task, error) : sitOut(task, error);
        }
        task.kind = Task.Kind.TAKE;
        task.failures = 0;
        task.outages = 0;
        return task.entity == null ? null : 0L;
    }

    private long count(Task task, Throwable error) {
        task.failures++;
        task.cause = Letters.causeOf(chain(error).map(Throwable::toString).collect(Collectors.joining(": ")));
        LOG.warn("attempt {} of {} at {} failed with {}", task.failures, parts.options.attempts, task, error.getClass().getName());
        if (task.failures < parts.options.attempts) {
            return parts.options.pauseMsAfter(task.failures);
        } else if (parts.letters == null) {
            throw new ProcessingException("the handler has given up on " + task + ". Mend it, or set a dead-letter topic.", error);
        }
        return 0;
    }

    private long sitOut(Task task, Throwable error) {
        if (error instanceof ProcessingException stop) {
            throw stop;
        } else if (stateOf(error).matches(LASTING)) {
            throw new ProcessingException(refusal(error), null);
        }
        parts.crew.disturb();
        LOG.warn("retrying after {}", summary(error));
        return Math.min(50L << Math.min(++task.outages, 10), 5000);
    }

    /** Returns the entity, if it may have parked events that can run. */
    private Long step(Connection connection, Task task) throws Exception {
        Tables tables = parts.tables;
        if (tables == null) {
            handle(connection, task);
        } else if (task.kind == Task.Kind.SWEEP) {
            sweep(connection);
        } else if (task.failures >= parts.options.attempts) {
            bury(connection, task);
        } else if (task.kind != Task.Kind.TAKE) {
            Tables.Admission admission = tables.admit(connection, task.kind == Task.Kind.PASS ? "pass" : "handle", task.record);
            if (admission.verdict().equals("handle")) {
                handle(connection, task);
            } else if (admission.verdict().equals("aside")) {
                LOG.warn("{} is kept aside, since its number is wrong. See `outfall inbox list`.", task);
            }
            return admission.verdict().equals("ready") ? admission.entity() : null;
        } else {
            Optional<Tables.Taken> taken = tables.take(connection, task.entity);
            if (taken.isPresent()) {
                task.failures = taken.get().number().equals(task.number) ? task.failures : 0;
                task.number = taken.get().number();
                task.record = taken.get().record();
                handle(connection, task);
                return task.entity;
            }
        }
        return null;
    }

    private void handle(Connection connection, Task task) throws Exception {
        hasReachedHandler = true;
        Scope scope = Routing.scope(task.record);
        try (scope) {
            handler.handle(task.record, connection == null ? null : lend(connection));
        }
        if (connection != null) {
            Tables.requireSound(connection);
        }
    }

    /** A handler that ended the transaction would part its work from the record of it. */
    private static Connection lend(Connection connection) {
        return Calls.proxy(Connection.class, (self, method, arguments) -> {
            String name = method.getName();
            boolean ends = arguments == null ? name.equals("commit") || name.equals("rollback") : name.equals("setAutoCommit") && (Boolean) arguments[0];
            if (ends) {
                throw new SQLException("the processor ends this transaction. Throw to roll it back, or use a savepoint.");
            }
            return name.equals("close") ? null : Calls.forward(connection, method, arguments);
        });
    }

    private void bury(Connection connection, Task task) throws SQLException, InterruptedException {
        Tables.Admission parked = task.kind == Task.Kind.TAKE
                ? new Tables.Admission("", task.entity, task.number)
                : parts.tables.admit(connection, "park", task.record);
        if (parts.tables.bury(connection, parked.entity(), parked.number(), task.cause)) {
            String sandbox = parts.gate.sandbox().orElse(null);
            parts.letters.send(task.record, Letters.headersFor(task.record, parts.gate.baselineGroup(), sandbox, task.failures, task.cause));
            LOG.error("{} is a dead letter, and holds its entity. See `outfall inbox list`.", task);
        }
    }

    private void sweep(Connection connection) throws SQLException {
        Crew crew = parts.crew;
        for (Tables.Due due : parts.tables.sweep(connection, crew.places(0), crew.places(parts.options.gapTimeout.toMillis()))) {
            if (due.complaint() == null) {
                crew.addChore(due.place(), due.name(), new Task(Task.Kind.TAKE, null, due.entity()));
            } else if (parts.options.onGap == Options.OnGap.FAIL) {
                throw new ProcessingException(due.complaint(), null);
            } else {
                LOG.warn("{}", due.complaint());
            }
        }
    }

    private static Stream<Throwable> chain(Throwable error) {
        return Stream.iterate(error, Objects::nonNull, Throwable::getCause).limit(8);
    }

    private static String stateOf(Throwable error) {
        return chain(error).map(one -> one instanceof SQLException sql ? sql.getSQLState() : null).filter(Objects::nonNull).findFirst().orElse("");
    }

    /** Without the server's detail, which may quote a row, or a URL, which may hold a password. */
    private static String summary(Throwable error) {
        return error.toString().lines().findFirst().orElse("").replaceAll("(jdbc:|\\w+://).*", "(a URL)").replaceAll("\\.$", "");
    }

    private static String refusal(Throwable error) {
        String fix = stateOf(error).matches("(3F|42)...") ? " Apply what `outfall policy --consumer GROUP --format postgres` prints." : "";
        return "the database cannot be used: " + summary(error) + "." + fix;
    }
}
