package dev.outfall.spring;

import java.sql.SQLException;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.RecordDeserializationException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import org.springframework.kafka.listener.ListenerUtils;
import org.springframework.kafka.listener.MessageListenerContainer;
import org.springframework.kafka.support.TopicPartitionOffset;

/** Makes a listener's consumer deliver a failed record again, after a log line and a pause. It never gives up. */
final class Redelivery {
    private static final Logger LOG = LoggerFactory.getLogger(Redelivery.class);
    private static final long FIRST_PAUSE_MS = 10;
    /** The consumer does not poll during a pause, so this must stay well below {@code max.poll.interval.ms}. */
    private static final long MAX_PAUSE_MS = 5000;
    private static final int MAX_CAUSES = 8;

    /** The last failure in each partition. Each consumer has its own thread. */
    private final ThreadLocal<Map<TopicPartition, Failure>> failures = ThreadLocal.withInitial(HashMap::new);

    private record Failure(long offset, int attempts) {}

    /** Seeks back to the records that the listener has not finished. The first of them is the one that failed. */
    void retry(Iterable<? extends ConsumerRecord<?, ?>> unfinished, Exception error, Consumer<?, ?> consumer,
            MessageListenerContainer container) {
        seekBack(unfinished, consumer);
        ConsumerRecord<?, ?> failed = unfinished.iterator().next();
        logAndPause(new TopicPartition(failed.topic(), failed.partition()), failed.offset(), error, container);
    }

    /** Pauses after a poll that failed at a record. The consumer's position is still at that record. */
    void retry(RecordDeserializationException error, MessageListenerContainer container) {
        logAndPause(error.topicPartition(), error.offset(), error, container);
    }

    /** Returns the number of the record's next attempt, starting at 1. */
    int nextAttempt(TopicPartitionOffset record) {
        Failure last = failures.get().get(record.getTopicPartition());
        return last != null && last.offset == record.getOffset() ? last.attempts + 1 : 1;
    }

    /** Makes the next poll start at the first of these records in each partition that is still assigned. */
    static void seekBack(Iterable<? extends ConsumerRecord<?, ?>> records, Consumer<?, ?> consumer) {
        Map<TopicPartition, Long> firstOffsets = new HashMap<>();
        for (ConsumerRecord<?, ?> record : records) {
            firstOffsets.merge(new TopicPartition(record.topic(), record.partition()), record.offset(), Math::min);
        }
        firstOffsets.keySet().retainAll(consumer.assignment());
        firstOffsets.forEach(consumer::seek);
    }

    private void logAndPause(
            TopicPartition partition, long offset, Exception error, MessageListenerContainer container) {
        int attempts = nextAttempt(new TopicPartitionOffset(partition.topic(), partition.partition(), offset));
        failures.get().put(partition, new Failure(offset, attempts));
        long pauseMs = Math.min(FIRST_PAUSE_MS << Math.min(attempts - 1, 10), MAX_PAUSE_MS);
        LOG.error("attempt {} at {} [{}] @{} failed with {}. The application uses the inbox, so the record is not "
                + "skipped, and the records behind it wait. Retrying in {} ms.",
                attempts, partition.topic(), partition.partition(), offset, describe(error), pauseMs);
        try {
            ListenerUtils.stoppableSleep(container, pauseMs);
        } catch (InterruptedException interrupted) {
            Thread.currentThread().interrupt();
        }
    }

    /** Names the error's causes and where the last one was thrown. Their texts can quote the payload. */
    private static String describe(Exception error) {
        List<Throwable> causes = Stream.<Throwable>iterate(error, Objects::nonNull, Throwable::getCause)
                .limit(MAX_CAUSES)
                .toList();
        String names = causes.stream().map(Redelivery::nameOf).collect(Collectors.joining(", caused by "));
        StackTraceElement[] frames = causes.get(causes.size() - 1).getStackTrace();
        return frames.length == 0 ? names : names + " at " + frames[0];
    }

    private static String nameOf(Throwable error) {
        String name = error.getClass().getName();
        return error instanceof SQLException sqlError ? name + " (SQLSTATE " + sqlError.getSQLState() + ")" : name;
    }
}
