package dev.outfall.kit;

import org.apache.kafka.clients.consumer.ConsumerRecord;

/** A worker's job. It goes from HANDLE or PASS to TAKE once its entity has parked events that may run. */
final class Task {
    Kind kind;
    /** Under TAKE, the last one taken, and number is its number. */
    ConsumerRecord<byte[], byte[]> record;
    Long entity;
    Long number;
    int failures;
    int outages;
    String cause;

    enum Kind { HANDLE, PASS, TAKE, SWEEP }

    Task(Kind kind, ConsumerRecord<byte[], byte[]> record, Long entity) {
        this.kind = kind;
        this.record = record;
        this.entity = entity;
    }

    /** Its record's place alone, so that it can be logged. */
    @Override
    public String toString() {
        return record == null ? kind.name() : record.topic() + " [" + record.partition() + "] @" + record.offset();
    }
}
