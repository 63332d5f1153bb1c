-- Routing keys for ordinary tables.

CREATE OR REPLACE FUNCTION outfall.write_context() RETURNS trigger
LANGUAGE plpgsql AS $$
DECLARE
    baggage text := pg_catalog.current_setting('outfall.baggage', true);
    context jsonb := CASE WHEN baggage <> '' THEN pg_catalog.jsonb_build_object('baggage', baggage) END;
BEGIN
    -- The second way takes any column, and has Postgres store the row's large values anew.
    IF TG_ARGV[0] = 'metadata' THEN
        NEW.metadata := context;
    ELSE
        NEW := pg_catalog.jsonb_populate_record(NEW, pg_catalog.jsonb_build_object(TG_ARGV[0], context));
    END IF;
    RETURN NEW;
END
$$;

-- From now on, each insert and update sets this column to its transaction's context, or to NULL.
-- Whatever the application writes there is overwritten, since an ORM writes back what it has read.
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
