-- A trigger that stores the transaction's context, and so its routing key, in a column of an ordinary table.

CREATE OR REPLACE FUNCTION outfall.write_context() RETURNS trigger
LANGUAGE plpgsql AS $$
DECLARE
    context jsonb := outfall.with_context(NULL);
BEGIN
    -- jsonb_populate_record can set any column, but it makes Postgres store the row's TOAST values again.
    -- So the usual column is assigned directly.
    IF TG_ARGV[0] = 'metadata' THEN
        NEW.metadata := context;
    ELSE
        NEW := pg_catalog.jsonb_populate_record(NEW, pg_catalog.jsonb_build_object(TG_ARGV[0], context));
    END IF;
    RETURN NEW;
END
$$;

-- Installs the trigger. Each later insert and update sets the column to its transaction's context, or to NULL.
-- Any value from the application is overwritten, because an ORM writes back the old value that it has read.
CREATE OR REPLACE FUNCTION outfall.track_context(target regclass, "column" name DEFAULT 'metadata') RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (
        SELECT FROM pg_catalog.pg_attribute a JOIN pg_catalog.pg_type t ON t.oid = a.atttypid
        WHERE attrelid = target AND attname = "column" AND NOT attnotnull AND attgenerated = ''
            AND t.typname IN ('json', 'jsonb', 'text', 'varchar')
    ) THEN
        RAISE undefined_column USING
            MESSAGE = pg_catalog.format('%s has no column %I that is json, jsonb or text and may be NULL', target, "column"),
            HINT = pg_catalog.format('Run ALTER TABLE %s ADD COLUMN %I jsonb; or name another column.', target, "column");
    END IF;
    EXECUTE pg_catalog.format(
        'CREATE OR REPLACE TRIGGER outfall_track_context BEFORE INSERT OR UPDATE ON %s '
        'FOR EACH ROW EXECUTE FUNCTION outfall.write_context(%L)', target, "column");
END
$$;
