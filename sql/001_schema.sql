-- The schema that holds everything of Outfall's. Each file here can be applied any number of times.
-- A table's comment gives its format version.

-- CREATE SCHEMA IF NOT EXISTS would need the right to create one even where it exists.
DO $$
BEGIN
    IF pg_catalog.to_regnamespace('outfall') IS NULL THEN
        CREATE SCHEMA outfall;
    END IF;
END
$$;
