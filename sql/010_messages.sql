-- Events without a table. Any role can write a WAL message, so outfall.emit_message signs the ones that it writes.

-- The signing key. Only connectors should be able to read it, because anyone who has it can forge events.
-- Postgres has SHA-256 but no built-in HMAC, so the table also stores the two padded keys of HMAC-SHA-256.
CREATE TABLE IF NOT EXISTS outfall.message_key (
    only_row      boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    key           bytea NOT NULL,
    inner_pad     bytea NOT NULL,
    outer_pad     bytea NOT NULL,
    -- An earlier key stays valid for the messages that were committed before it was replaced.
    replaced_keys bytea[] NOT NULL,
    replaced_at   pg_lsn[] NOT NULL
);
COMMENT ON TABLE outfall.message_key IS 'Outfall format 1';

-- Creates a new key. This waits for the open transactions that have signed with the old key, and transactions
-- that want to sign wait for it in turn.
CREATE OR REPLACE FUNCTION outfall.replace_message_key() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '10s' AS $$
DECLARE
    new_key   bytea := sha512(uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()));
    keys      bytea[];
    positions pg_lsn[];
BEGIN
    LOCK outfall.message_key;
    SELECT replaced_keys || key, replaced_at || pg_current_wal_insert_lsn() INTO keys, positions FROM outfall.message_key;
    -- After a DELETE, a transaction with an older snapshot would still see the old key, and sign with it.
    -- After TRUNCATE it sees no key, so its call fails.
    TRUNCATE outfall.message_key;
    INSERT INTO outfall.message_key (key, inner_pad, outer_pad, replaced_keys, replaced_at)
    SELECT new_key,
        string_agg(set_byte('0', 0, get_byte(new_key, at) # 54), ''::bytea ORDER BY at),
        string_agg(set_byte('0', 0, get_byte(new_key, at) # 92), ''::bytea ORDER BY at),
        coalesce(keys, '{}'), coalesce(positions, '{}')
    FROM generate_series(0, 63) at;
END
$$;

-- Writes an event only to the WAL, as part of the caller's transaction, and returns its id.
-- The payload is written as a JSON string, so that SQL's NULL (a tombstone) differs from JSON's null.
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
    rest     bytea;
    digest   text;
    signed   bytea;
    code     text;
BEGIN
    IF aggregatetype IS NULL OR prefix IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'outfall.emit_message needs an aggregatetype and a prefix';
    END IF;
    metadata := outfall.with_context(metadata);
    -- The content is one JSON object whose first member is the signature. `rest` is everything after its digits.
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
REVOKE ALL ON FUNCTION outfall.replace_message_key() FROM PUBLIC;

-- On the first installation only: revoke whatever ALTER DEFAULT PRIVILEGES has granted, and create the key.
DO $$
DECLARE
    grantee text;
BEGIN
    IF EXISTS (SELECT FROM outfall.message_key) THEN
        RETURN;
    END IF;
    FOR grantee IN
        SELECT DISTINCT CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END
        FROM (
            SELECT relowner, relacl FROM pg_catalog.pg_class WHERE oid = 'outfall.message_key'::regclass
            UNION ALL SELECT proowner, proacl FROM pg_catalog.pg_proc WHERE oid = 'outfall.emit_message'::regproc
        ) object (owner, rights), pg_catalog.aclexplode(rights) acl
        WHERE acl.grantee <> owner
    LOOP
        EXECUTE 'REVOKE ALL ON outfall.message_key FROM ' || grantee;
        EXECUTE 'REVOKE ALL ON FUNCTION outfall.emit_message FROM ' || grantee;
    END LOOP;
    PERFORM outfall.replace_message_key();
END
$$;
