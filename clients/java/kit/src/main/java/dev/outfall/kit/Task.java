package dev.outfall.kit;

import org.apache.kafka.clients.consumer.ConsumerRecord;

/**
 * What a worker does in its next transaction. A HANDLE or PASS task becomes a TAKE task if its entity then has parked
 * events that can run.
 */
final class Task {
    Kind kind;
    /** The record from Kafka. In a TAKE task, the parked event that was taken last. */
    ConsumerRecord<byte[], byte[]> record;
    /** The id of the entity's row in {@code outfall.entities}. */
    Long entity;
    /** The number in {@code outfall.parked} of the event that was taken last. */
    Long parkedNumber;
    /** How many times the handler has failed on this event. */
    int failures;
    /** How many times the step has failed outside the handler. These failures use up no attempts. */
    int outages;
    /** The text of the handler's last error. */
    String cause;
    /** Whether a step has committed, and the route map has yet to hear how many events are parked now. */
    boolean isReportDue;

    enum Kind {
        /** Handle a record that this version owns. */
        HANDLE,
        /** Tell the guard the sequence number of a record that another version owns. */
        PASS,
        /** Handle the entity's next parked event. */
        TAKE,
        /** Look for entities that are ready to run, and for gaps that have timed out. */
        SWEEP
    }

    Task(Kind kind, ConsumerRecord<byte[], byte[]> record, Long entity) {
        this.kind = kind;
        this.record = record;
        this.entity = entity;
    }

    /** Names only the topic, partition and offset, so that logging a task does not reveal its payload. */
    @Override
    public String toString() {
        return record == null ? kind.name() : record.topic() + " [" + record.partition() + "] @" + record.offset();
    }
}
