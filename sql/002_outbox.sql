-- The outbox, and the functions that applications write to it with.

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

-- Each entity's last number. It outlives the outbox's rows, so a number is never given twice.
CREATE TABLE IF NOT EXISTS outfall.sequences (
    aggregatetype text,
    aggregateid   text,
    last_sequence bigint NOT NULL,
    PRIMARY KEY (aggregatetype, aggregateid)
);
COMMENT ON TABLE outfall.sequences IS 'Outfall format 1';

-- Gives the rest of this transaction's events this W3C baggage, such as 'routing-key=k7,tenant=acme'.
-- It ends with the transaction, so a pooled connection cannot carry it into another request.
CREATE OR REPLACE FUNCTION outfall.set_baggage(baggage text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    context text := coalesce(baggage, '');
BEGIN
    -- The changes of ordinary tables learn of it through the WAL. Where no publication has any, that is spared.
    IF context <> coalesce(pg_catalog.current_setting('outfall.baggage', true), '')
        AND NOT pg_catalog.current_setting('transaction_read_only')::boolean
        AND EXISTS (SELECT FROM pg_catalog.pg_publication WHERE pubupdate OR pubdelete OR pubtruncate)
    THEN
        -- A message's LSN is that of its end, which the next row can share. In another subtransaction
        -- that row might then be decoded first, so a second message keeps the two apart.
        PERFORM pg_catalog.pg_logical_emit_message(true, 'outfall.context',
            pg_catalog.convert_to(pg_catalog.left(context, 1000000), CASE pg_catalog.getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END));
        PERFORM pg_catalog.pg_logical_emit_message(true, 'outfall.signal', ''::text);
    END IF;
    PERFORM pg_catalog.set_config('outfall.baggage', context, true);
END
$$;

-- A trigger and not a default, because ORMs send an explicit NULL.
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
-- transaction ends, so numbers follow commit order, and a rollback gives its number back.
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
