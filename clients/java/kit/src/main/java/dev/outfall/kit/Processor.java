package dev.outfall.kit;

import java.sql.Connection;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/**
 * A consumer that handles each entity's events in order, and retries those that fail.
 *
 * <p>An entity is one Kafka key on one topic. {@link Options} enables the inbox, the sequence guard, parallel workers
 * and dead letters. A processor can run only once.
 */
public final class Processor<K, V> {
    private final Map<String, Object> config;
    private final List<String> topics;
    private final Options options;
    private final Settings settings;
    private final WorkQueue workQueue;

    /** The application's code for one event. Several threads call it at once, for different entities. */
    @FunctionalInterface
    public interface TransactionalHandler<K, V> {
        /**
         * Does the event's work on the connection, without committing. If this throws, the transaction is rolled back
         * and the attempt counts as failed.
         */
        void handle(ConsumerRecord<K, V> record, Connection connection) throws Exception;
    }

    /**
     * Creates a processor, which connects only when you run it. Pass the baseline's config in every version. The
     * environment variables of {@link Settings#fromEnv} select the version.
     */
    public Processor(Map<?, ?> config, Collection<String> topics, Options options) {
        this(config, topics, options, Settings.fromEnv());
    }

    /** Creates a processor for the version that the settings name. Pass the baseline's config. */
    public Processor(Map<?, ?> config, Collection<String> topics, Options options, Settings settings) {
        if (options.replays && !options.inbox) {
            throw new SetupException("the replays option needs the inbox. Enable the inbox too.");
        } else if (options.deadLetterTopic != null && topics.contains(options.deadLetterTopic)) {
            throw new SetupException("the consumer reads its own dead-letter topic. Use a separate topic.");
        }
        this.config = GatedConsumer.validatedCopy(config);
        this.topics = List.copyOf(topics);
        this.options = options;
        this.settings = settings;
        workQueue = new WorkQueue(options);
    }

    /**
     * Calls the handler for each event, without a database. The inbox, the guard and dead letters must be off. Returns
     * after {@link #stop} or an interrupt, or when this sandbox has ended.
     *
     * @throws ProcessingException if the handler fails on its last attempt
     */
    public void run(GatedConsumer.Handler<K, V, Exception> handler) {
        if (options.needsDatabase()) {
            throw new SetupException("the inbox, the guard and dead letters need a database. Use runIn.");
        }
        process(null, (record, noConnection) -> handler.handle(record));
    }

    /**
     * Like {@link #run}, but handles each event in a transaction, which commits if the handler returns. The outbox
     * events that the handler writes in that transaction get the event's routing key and trace.
     */
    public void runIn(Database database, TransactionalHandler<K, V> handler) {
        process(Objects.requireNonNull(database), handler);
    }

    /**
     * Asks the processor to stop. Safe to call from any thread. The processor waits up to 30 s for running handlers,
     * commits its offsets and leaves the group.
     */
    public void stop() {
        workQueue.isStopping = true;
    }

    private void process(Database database, TransactionalHandler<K, V> handler) {
        boolean wasInterrupted;
        try (Gate gate = new Gate(settings, Objects.toString(config.get("group.id"), null));
                DeadLetterProducer deadLetters = openDeadLetterProducer()) {
            InboxStore store = options.needsDatabase()
                    ? new InboxStore(gate.baselineGroup(), gate.sandbox().orElse(null), options)
                    : null;
            Worker.Context context = new Worker.Context(options, gate, workQueue, database, store, deadLetters);
            context.checkDatabase();
            config.putAll(gate.overrides(Objects.toString(config.get("client.id"), null)));
            config.put("enable.auto.commit", "false");
            try (Consumer<byte[], byte[]> consumer =
                    new KafkaConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
                for (int number = 0; number < options.workers; number++) {
                    startWorker(context, new DeserializingHandler<>(config, handler), number);
                }
                wasInterrupted = new Dispatcher(consumer, gate, workQueue, options).run(topics);
            }
        } finally {
            stop();
        }
        if (wasInterrupted) {
            Thread.currentThread().interrupt();
        }
        Throwable failure = workQueue.failure.get();
        if (failure instanceof ProcessingException processingFailure) {
            throw processingFailure;
        } else if (failure != null) {
            throw new ProcessingException("a worker has failed", failure);
        }
    }

    /** Returns null if no dead-letter topic is set. */
    private DeadLetterProducer openDeadLetterProducer() {
        return options.deadLetterTopic == null ? null : new DeadLetterProducer(config, options.deadLetterTopic);
    }

    private void startWorker(Worker.Context context, DeserializingHandler<K, V> handler, int number) {
        Thread worker = new Thread(() -> {
            try (handler) {
                workQueue.work(new Worker(context, handler)::runStep);
            }
        }, "outfall-" + number);
        worker.setDaemon(true);
        worker.start();
    }
}
