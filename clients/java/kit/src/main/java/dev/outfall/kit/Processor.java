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
 * The whole way of a record: the gate, a lane for its entity, the inbox, the guard, the handler, and retries.
 * It runs once.
 */
public final class Processor<K, V> {
    private final Map<String, Object> config;
    private final List<String> topics;
    private final Options options;
    private final Settings settings;
    private final Crew crew;

    /** Does one event's work. Several threads call it, for different entities. */
    @FunctionalInterface
    public interface TransactionalHandler<K, V> {
        /** If it throws, the transaction is rolled back and the event is tried again. */
        void handle(ConsumerRecord<K, V> record, Connection connection) throws Exception;
    }

    /** The config is the baseline's, and the environment says which version this is. */
    public Processor(Map<?, ?> config, Collection<String> topics, Options options) {
        this(config, topics, options, Settings.fromEnv());
    }

    /** The config is the baseline's, and the settings say which version this is. */
    public Processor(Map<?, ?> config, Collection<String> topics, Options options, Settings settings) {
        if (options.replays && !options.inbox) {
            throw new SetupException("replays are let through by the inbox. Switch that on too.");
        } else if (options.deadLetterTopic != null && topics.contains(options.deadLetterTopic)) {
            throw new SetupException("the dead-letter topic is among those that are read. Give it one of its own.");
        }
        this.config = GatedConsumer.checked(config);
        this.topics = List.copyOf(topics);
        this.options = options;
        this.settings = settings;
        crew = new Crew(options);
    }

    /**
     * Without a database. It returns after {@link #stop}, an interrupt or the end of its sandbox, or throws a
     * {@link ProcessingException}.
     */
    public void run(GatedConsumer.Handler<K, V, Exception> handler) {
        if (options.needsTables()) {
            throw new SetupException("the inbox, the guard and dead letters need a database. Use runIn.");
        }
        process(null, (record, none) -> handler.handle(record));
    }

    /** As {@link #run}, with each event in a transaction. */
    public void runIn(Database database, TransactionalHandler<K, V> handler) {
        process(Objects.requireNonNull(database), handler);
    }

    /** May be called from any thread. */
    public void stop() {
        crew.isStopping = true;
    }

    private void process(Database database, TransactionalHandler<K, V> handler) {
        boolean wasInterrupted;
        try (Gate gate = new Gate(settings, Objects.toString(config.get("group.id"), null));
                Letters letters = options.deadLetterTopic == null ? null : new Letters(config, options.deadLetterTopic)) {
            Tables tables = options.needsTables() ? new Tables(gate.baselineGroup(), gate.sandbox().orElse(null), options) : null;
            Steps.Parts parts = new Steps.Parts(options, gate, crew, database, tables, letters);
            parts.check();
            config.putAll(gate.overrides());
            config.put("enable.auto.commit", "false");
            try (Consumer<byte[], byte[]> consumer = new KafkaConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
                for (int number = 0; number < options.workers; number++) {
                    startWorker(parts, new Decoding<>(config, handler), number);
                }
                wasInterrupted = new Dispatcher(consumer, gate, crew, options).run(topics);
            }
        } finally {
            stop();
        }
        if (wasInterrupted) {
            Thread.currentThread().interrupt();
        }
        if (crew.failure.get() != null) {
            throw crew.failure.get() instanceof ProcessingException own ? own : new ProcessingException("a worker has failed", crew.failure.get());
        }
    }

    private void startWorker(Steps.Parts parts, Decoding<K, V> decoding, int number) {
        Thread worker = new Thread(() -> {
            try (decoding) {
                crew.work(new Steps(parts, decoding)::attempt);
            }
        }, "outfall-" + number);
        worker.setDaemon(true);
        worker.start();
    }
}
