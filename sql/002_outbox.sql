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

-- Sets the W3C baggage for the later events of this transaction, such as 'routing-key=k7,tenant=acme'.
-- The baggage ends with the transaction, so a pooled connection cannot carry it into another request.
CREATE OR REPLACE FUNCTION outfall.set_baggage(baggage text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    context text := coalesce(baggage, '');
BEGIN
    -- A WAL message carries the baggage to the changes of ordinary tables. It is not written if every
    -- publication has only inserts, because then only outboxes are published.
    IF context <> coalesce(pg_catalog.current_setting('outfall.baggage', true), '')
        AND NOT pg_catalog.current_setting('transaction_read_only')::boolean
        AND EXISTS (SELECT FROM pg_catalog.pg_publication WHERE pubupdate OR pubdelete OR pubtruncate)
    THEN
        -- A message's LSN is that of its end, so the next row can have the same LSN. If that row is in another
        -- subtransaction, it might be decoded before the message. A second, empty message keeps the two apart.
        PERFORM pg_catalog.pg_logical_emit_message(true, 'outfall.context',
            pg_catalog.convert_to(pg_catalog.left(context, 1000000), CASE pg_catalog.getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END));
        PERFORM pg_catalog.pg_logical_emit_message(true, 'outfall.signal', ''::text);
    END IF;
    PERFORM pg_catalog.set_config('outfall.baggage', context, true);
END
$$;

-- Copies the baggage into an event that has no metadata. A column default would not do, because ORMs send an
-- explicit NULL.
CREATE OR REPLACE FUNCTION outfall.fill_metadata() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    NEW.metadata := pg_catalog.jsonb_build_object('baggage', pg_catalog.current_setting('outfall.baggage'));
    RETURN NEW;
END
$$;

CREATE OR REPLACE TRIGGER fill_metadata BEFORE INSERT ON outfall.outbox FOR EACH ROW
    WHEN (coalesce(NEW.metadata, 'null') = 'null' AND pg_catalog.current_setting('outfall.baggage', true) <> '')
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
