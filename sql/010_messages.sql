-- Events without a table. Any role can write a WAL message, so `emit_message` signs its own.

-- The key of the signatures. Only connectors may read it: whoever has it can forge events.
-- The pads are the key as HMAC-SHA-256 uses it, since SQL has SHA-256 and no HMAC.
CREATE TABLE IF NOT EXISTS outfall.message_key (
    only_row  boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    key       bytea NOT NULL,
    inner_pad bytea NOT NULL,
    outer_pad bytea NOT NULL
);
COMMENT ON TABLE outfall.message_key IS 'Outfall format 1';

-- ALTER DEFAULT PRIVILEGES may have opened the new table to other roles.
DO $$
DECLARE
    grantee text;
BEGIN
    FOR grantee IN
        SELECT DISTINCT CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END
        FROM pg_catalog.pg_class, pg_catalog.aclexplode(relacl) acl
        WHERE oid = 'outfall.message_key'::regclass AND acl.grantee <> relowner
            AND NOT EXISTS (SELECT FROM outfall.message_key)
    LOOP
        EXECUTE 'REVOKE ALL ON outfall.message_key FROM ' || grantee;
    END LOOP;
END
$$;

WITH new AS MATERIALIZED (
    SELECT pg_catalog.sha512(
        pg_catalog.uuid_send(pg_catalog.gen_random_uuid()) || pg_catalog.uuid_send(pg_catalog.gen_random_uuid())
    ) AS key
)
INSERT INTO outfall.message_key (key, inner_pad, outer_pad)
SELECT key,
    pg_catalog.string_agg(pg_catalog.set_byte('0', 0, pg_catalog.get_byte(key, at) # 54), ''::bytea ORDER BY at),
    pg_catalog.string_agg(pg_catalog.set_byte('0', 0, pg_catalog.get_byte(key, at) # 92), ''::bytea ORDER BY at)
FROM new, pg_catalog.generate_series(0, 63) at
GROUP BY key
ON CONFLICT DO NOTHING;

-- Writes an event to the WAL alone, as part of the caller's transaction, and returns its id.
-- The payload goes as a string, so that SQL's NULL, which is a tombstone, differs from JSON's.
CREATE OR REPLACE FUNCTION outfall.emit_message(
    aggregatetype text,
    aggregateid   text,
    type          text,
    payload       jsonb,
    metadata      jsonb DEFAULT NULL,
    prefix        text DEFAULT 'outbox'
) RETURNS uuid
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    event_id uuid := gen_random_uuid();
    baggage  text := current_setting('outfall.baggage', true);
    rest     bytea;
    digest   text;
    signed   bytea;
    code     text;
BEGIN
    IF aggregatetype IS NULL OR prefix IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'outfall.emit_message needs an aggregatetype and a prefix';
    END IF;
    IF coalesce(metadata, 'null') = 'null' AND baggage <> '' THEN
        metadata := jsonb_build_object('baggage', baggage);
    END IF;
    -- The content is one JSON object whose first member is the signature. `rest` is all that follows its digits.
    rest := convert_to('", ' || substr(json_build_object(
        'id', event_id, 'aggregatetype', aggregatetype, 'aggregateid', aggregateid, 'type', type,
        'payload', payload::text, 'metadata', metadata)::text, 2), 'UTF8');
    digest := encode(sha256(rest), 'hex');
    signed := convert_to(pg_current_xact_id()::text::bigint % 4294967296 || ' ' || digest || prefix, 'UTF8');
    SELECT encode(sha256(outer_pad || sha256(inner_pad || signed)), 'hex') INTO STRICT code FROM outfall.message_key;
    PERFORM pg_logical_emit_message(true, prefix, convert_to('{"signature":"' || digest || code, 'UTF8') || rest);
    RETURN event_id;
END
$$;

REVOKE ALL ON FUNCTION outfall.emit_message(text, text, text, jsonb, jsonb, text) FROM PUBLIC;
