-- The outbox table, and the functions that applications use to write events to it.

CREATE TABLE IF NOT EXISTS outfall.outbox (
    id            uuid PRIMARY KEY DEFAULT pg_catalog.gen_random_uuid(),
    aggregatetype text NOT NULL,
    aggregateid   text,
    type          text,
    payload       jsonb,
    metadata      jsonb,
    sequence      bigint,
    created_at    timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp()
);
COMMENT ON TABLE outfall.outbox IS 'Outfall format 1';

-- The last sequence number of each entity. It is kept when outbox rows are deleted, so no number is used twice.
CREATE TABLE IF NOT EXISTS outfall.sequences (
    aggregatetype text,
    aggregateid   text,
    last_sequence bigint NOT NULL,
    PRIMARY KEY (aggregatetype, aggregateid)
);
COMMENT ON TABLE outfall.sequences IS 'Outfall format 1';

-- Adds the transaction's context to an event's metadata. A column default would not do, because ORMs send an
-- explicit NULL.
CREATE OR REPLACE FUNCTION outfall.fill_metadata() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    NEW.metadata := outfall.with_context(NEW.metadata);
    RETURN NEW;
END
$$;

CREATE OR REPLACE TRIGGER fill_metadata BEFORE INSERT ON outfall.outbox FOR EACH ROW
    WHEN (pg_catalog.current_setting('outfall.baggage', true) <> '' OR pg_catalog.current_setting('outfall.traceparent', true) <> '')
    EXECUTE FUNCTION outfall.fill_metadata();

-- Inserts an event and returns its id. The entity's row in outfall.sequences stays locked until the
-- transaction ends, so sequence numbers follow commit order, and a rollback leaves no gap.
CREATE OR REPLACE FUNCTION outfall.emit(
    aggregatetype text,
    aggregateid   text,
    type          text,
    payload       jsonb,
    metadata      jsonb DEFAULT NULL,
    numbered      boolean DEFAULT true
) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    event_id uuid := pg_catalog.gen_random_uuid();
    number   bigint;
BEGIN
    IF numbered IS NOT FALSE THEN
        IF emit.aggregateid IS NULL THEN
            RAISE null_value_not_allowed USING
                MESSAGE = 'outfall.emit cannot number an event whose aggregateid is NULL',
                HINT = 'Give an aggregateid, or pass numbered => false.';
        END IF;
        INSERT INTO outfall.sequences AS s VALUES (emit.aggregatetype, emit.aggregateid, 1)
        ON CONFLICT ON CONSTRAINT sequences_pkey DO UPDATE SET last_sequence = s.last_sequence + 1
        RETURNING s.last_sequence INTO number;
    END IF;
    INSERT INTO outfall.outbox (id, aggregatetype, aggregateid, type, payload, metadata, sequence)
    VALUES (event_id, emit.aggregatetype, emit.aggregateid, emit.type, emit.payload, emit.metadata, number);
    RETURN event_id;
END
$$;
