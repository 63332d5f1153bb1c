package dev.outfall.kit;

import java.sql.Connection;
import java.sql.SQLException;
import java.util.List;
import java.util.Objects;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.header.Headers;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Runs the tasks of the work queue on one thread, and decides what follows a failure.
 *
 * <p>A task runs in steps. Each step is one transaction, and the task advances only after that transaction commits. A
 * failure uses up one of an event's attempts only if the handler was called. A database outage therefore creates no
 * dead letters.
 *
 * <p>In a sandbox, a step that may have changed the parked events is followed by a report to the route map. The task
 * does not finish until that report succeeds, so a release that sees the committed offset also sees the report.
 */
final class Worker {
    private static final Logger LOG = LoggerFactory.getLogger(Worker.class);
    /** Matches the SQLSTATEs that a retry cannot fix, such as 28xxx (login refused) and 42xxx (missing object). */
    private static final String PERMANENT_SQLSTATES = "(0A|22|23|28|3D|3F|42|54|P0)...";

    private final Context context;
    private final Processor.TransactionalHandler<byte[], byte[]> handler;
    private boolean hasReachedHandler;
    private boolean mayHaveChangedParked;

    /** The state that all workers share. The database, the store and the dead-letter producer are null if unused. */
    record Context(Options options, Gate gate, WorkQueue workQueue, Database database, InboxStore store,
            DeadLetterProducer deadLetters) {
        /** Checks the connection, and tests the kit's SQL functions with a sweep of no partitions. */
        void checkDatabase() {
            try {
                if (database != null) {
                    database.transact(
                            connection -> store == null ? null : store.sweep(connection, List.of(), List.of()));
                }
            } catch (Exception error) {
                throw new SetupException(describeDatabaseError(error));
            }
        }
    }

    Worker(Context context, Processor.TransactionalHandler<byte[], byte[]> handler) {
        this.context = context;
        this.handler = handler;
    }

    /** Runs the task's next step. Returns the milliseconds until the one after it, or null if the task is finished. */
    Long runStep(Task task) {
        hasReachedHandler = false;
        try {
            if (!task.isReportDue) {
                commitStep(task);
            }
            if (task.isReportDue) {
                reportParked(task);
            }
        } catch (Exception | StackOverflowError | AssertionError error) {
            return hasReachedHandler ? onHandlerFailure(task, error) : onOutage(task, error);
        }
        task.outages = 0;
        return task.entity == null ? null : 0L;
    }

    /** Runs a step in its transaction, and advances the task if that commits. */
    private void commitStep(Task task) throws Exception {
        mayHaveChangedParked = false;
        task.entity = context.database == null
                ? step(null, task)
                : context.database.transact(connection -> step(connection, task));
        task.kind = Task.Kind.TAKE;
        task.failures = 0;
        task.isReportDue = mayHaveChangedParked && context.gate.sandbox().isPresent();
    }

    private void reportParked(Task task) throws Exception {
        // The handler's work has committed, so a failure from here on is an outage.
        hasReachedHandler = false;
        context.gate.reportParked(context.database.transact(context.store::countParked));
        task.isReportDue = false;
    }

    /** Counts a failed attempt. Returns the pause before the next step, or throws to stop the processor. */
    private long onHandlerFailure(Task task, Throwable error) {
        task.failures++;
        String description = causeChain(error).map(Throwable::toString).collect(Collectors.joining(": "));
        task.cause = DeadLetterProducer.sanitizeCause(description);
        LOG.warn("attempt {} of {} at {} failed with {}",
                task.failures, context.options.attempts, task, error.getClass().getName());
        if (task.failures < context.options.attempts) {
            return context.options.pauseMsAfter(task.failures);
        } else if (context.deadLetters == null) {
            throw new ProcessingException(
                    "the handler has given up on " + task + ". Fix the handler, or set a dead-letter topic.", error);
        }
        // The next step stores the event as a dead letter.
        return 0;
    }

    /** Returns the pause after a failure outside the handler, or throws to stop the processor. */
    private long onOutage(Task task, Throwable error) {
        if (error instanceof ProcessingException stop) {
            throw stop;
        } else if (sqlStateOf(error).matches(PERMANENT_SQLSTATES)) {
            throw new ProcessingException(describeDatabaseError(error), null);
        }
        context.workQueue.restartGapTimers();
        LOG.warn("retrying after {}", summary(error));
        task.outages++;
        // The pause doubles from 100 ms up to 5 s.
        return Math.min(50L << Math.min(task.outages, 10), 5000);
    }

    /** Does a step's work. Returns the id of its entity if that may have parked events that can run, or else null. */
    private Long step(Connection connection, Task task) throws Exception {
        InboxStore store = context.store;
        if (store == null) {
            callHandler(connection, task);
        } else if (task.kind == Task.Kind.SWEEP) {
            sweep(connection);
        } else if (task.failures >= context.options.attempts) {
            mayHaveChangedParked = true;
            storeDeadLetter(connection, task);
        } else if (task.kind == Task.Kind.TAKE) {
            mayHaveChangedParked = true;
            return handleNextParked(connection, task);
        } else {
            return admit(connection, task);
        }
        return null;
    }

    /** Passes a record from Kafka through the inbox and the guard, and handles it if its turn has come. */
    private Long admit(Connection connection, Task task) throws Exception {
        String intent = task.kind == Task.Kind.PASS ? "pass" : "handle";
        InboxStore.Admission admission = context.store.admit(connection, intent, task.record);
        mayHaveChangedParked = task.kind == Task.Kind.HANDLE && !admission.verdict().equals("handle");
        if (admission.verdict().equals("handle")) {
            callHandler(connection, task);
        } else if (admission.verdict().equals("aside")) {
            LOG.warn("{} was set aside, because its sequence number is late or invalid. See `{}`.",
                    task, listCommand());
        }
        return admission.verdict().equals("ready") ? admission.entity() : null;
    }

    private Long handleNextParked(Connection connection, Task task) throws Exception {
        InboxStore.ParkedEvent parked = context.store.take(connection, task.entity).orElse(null);
        if (parked == null) {
            return null;
        }
        // A different event gets a full set of attempts.
        if (!parked.parkedNumber().equals(task.parkedNumber)) {
            task.failures = 0;
        }
        task.parkedNumber = parked.parkedNumber();
        task.record = parked.record();
        callHandler(connection, task);
        return task.entity;
    }

    private void callHandler(Connection connection, Task task) throws Exception {
        ConsumerSpan.run(task.record, context.gate.group(), record -> {
            if (connection == null) {
                hasReachedHandler = true;
                handler.handle(record, null);
            } else {
                TransactionContext.current().applyIfSupported(connection);
                hasReachedHandler = true;
                handler.handle(record, guardTransaction(connection));
                InboxStore.requireUsableTransaction(connection);
            }
        });
    }

    /**
     * Wraps the connection so that the handler cannot end the transaction or close the connection. Ending the
     * transaction would separate the handler's work from the inbox row that records it.
     */
    private static Connection guardTransaction(Connection connection) {
        return Proxies.proxy(Connection.class, (self, method, arguments) -> {
            if (endsTransaction(method.getName(), arguments)) {
                throw new SQLException(
                        "the processor ends this transaction. Throw to roll it back, or use a savepoint.");
            }
            return method.getName().equals("close") ? null : Proxies.forward(connection, method, arguments);
        });
    }

    /** A rollback with an argument returns to a savepoint, so it does not end the transaction. */
    private static boolean endsTransaction(String method, Object[] arguments) {
        return switch (method) {
            case "commit", "rollback" -> arguments == null;
            case "setAutoCommit" -> (Boolean) arguments[0];
            default -> false;
        };
    }

    /** Parks the event as a dead letter, and sends it to the dead-letter topic before the transaction commits. */
    private void storeDeadLetter(Connection connection, Task task) throws SQLException, InterruptedException {
        Long entity = task.entity;
        Long parkedNumber = task.parkedNumber;
        if (task.kind != Task.Kind.TAKE) {
            InboxStore.Admission admission = context.store.admit(connection, "park", task.record);
            entity = admission.entity();
            parkedNumber = admission.parkedNumber();
        }
        if (context.store.bury(connection, entity, parkedNumber, task.cause)) {
            String service = context.gate.baselineGroup();
            String sandbox = context.gate.sandbox().orElse(null);
            Headers headers =
                    DeadLetterProducer.deadLetterHeaders(task.record, service, sandbox, task.failures, task.cause);
            context.deadLetters.send(task.record, headers);
            LOG.error("{} is a dead letter. See `{}`.", task, listCommand());
        }
    }

    /** Returns the command that lists this consumer's parked events. */
    private String listCommand() {
        String sandboxFlag = context.gate.sandbox().map(id -> " --sandbox " + id).orElse("");
        return "outfall inbox list --service " + context.gate.baselineGroup() + sandboxFlag;
    }

    /** Queues a task for each entity that is ready to run, and reports the gaps that have timed out. */
    private void sweep(Connection connection) throws SQLException {
        WorkQueue workQueue = context.workQueue;
        List<TopicPartition> assigned = workQueue.assignedPartitions();
        List<TopicPartition> settled = workQueue.partitionsReadFor(context.options.gapTimeout.toMillis());
        for (InboxStore.DueEntity due : context.store.sweep(connection, assigned, settled)) {
            if (due.gapMessage() == null) {
                workQueue.addIfLaneIdle(due.partition(), due.name(), new Task(Task.Kind.TAKE, null, due.entity()));
            } else if (context.options.onGap == Options.OnGap.FAIL) {
                throw new ProcessingException(due.gapMessage(), null);
            } else {
                LOG.warn("{}", due.gapMessage());
            }
        }
    }

    private static Stream<Throwable> causeChain(Throwable error) {
        return Stream.iterate(error, Objects::nonNull, Throwable::getCause).limit(8);
    }

    /** Returns the first SQLSTATE among the error and its causes, or an empty string. */
    private static String sqlStateOf(Throwable error) {
        return causeChain(error)
                .map(cause -> cause instanceof SQLException sqlError ? sqlError.getSQLState() : null)
                .filter(Objects::nonNull)
                .findFirst()
                .orElse("");
    }

    /**
     * Returns the error's first line, up to any URL. The later lines hold Postgres's detail, which can quote a row,
     * and a URL can hold a password.
     */
    private static String summary(Throwable error) {
        String firstLine = error.toString().lines().findFirst().orElse("");
        return firstLine.replaceAll("(jdbc:|\\w+://).*", "(a URL)").replaceAll("\\.$", "");
    }

    /** Describes a permanent database failure, with a fix if a schema, an object or a permission is missing. */
    private static String describeDatabaseError(Throwable error) {
        boolean isMissing = sqlStateOf(error).matches("(3F|42)...");
        String fix = isMissing ? " Apply what `outfall policy --consumer GROUP --format postgres` prints." : "";
        return "the database cannot be used: " + summary(error) + "." + fix;
    }
}
