-- The schema for all of Outfall's tables and functions. Each SQL file can be applied any number of times.
-- A table's comment gives the version of its format.

-- CREATE SCHEMA IF NOT EXISTS would need the permission to create a schema, even if this one exists.
DO $$
BEGIN
    IF pg_catalog.to_regnamespace('outfall') IS NULL THEN
        CREATE SCHEMA outfall;
    END IF;
END
$$;
