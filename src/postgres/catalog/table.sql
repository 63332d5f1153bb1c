-- Returns one row for each table, with what `Table` needs besides its definition. It locks no table.
WITH RECURSIVE
tree(root, oid) AS (
    SELECT oid, oid FROM pg_class WHERE oid = ANY ($oids) AND relkind IN ('r', 'p')
    UNION
    SELECT root, inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid
),
-- Each table, its partitions, and its heirs, which are the tables that inherit from it.
parts AS (
    SELECT root, c.oid, relreplident, reltoastrelid, relkind = 'f' AS is_foreign, relpersistence <> 'p' AS is_unlogged,
        c.oid <> root AND NOT relispartition AS is_heir, $lacks_identity AS lacks_identity
    FROM tree JOIN pg_class c USING (oid)
),
summaries AS (
    SELECT root,
        bool_and(relreplident = 'f') FILTER (WHERE NOT is_heir) AS is_full,
        min(oid) FILTER (WHERE lacks_identity AND NOT is_heir) AS without_identity,
        bool_or(reltoastrelid <> 0) FILTER (WHERE NOT is_heir) AS has_large_values,
        (array_agg(json_build_object(
            'name', oid::regclass::text, 'is_foreign', is_foreign, 'is_unlogged', is_unlogged, 'is_heir', is_heir
        ) ORDER BY is_heir, oid) FILTER (WHERE is_foreign OR is_unlogged OR is_heir))[1:5] AS unsent
    FROM parts GROUP BY root
)
SELECT c.oid, pg_has_role(relowner, 'USAGE'),
    has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'),
    row_security_active(c.oid), has_table_privilege(c.oid, 'DELETE'), getdatabaseencoding() <> 'SQL_ASCII',
    is_full, without_identity::regclass, has_large_values,
    EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname = 'outfall_track_context' AND tgenabled <> 'D'),
    EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND NOT indimmediate),
    coalesce(to_json(unsent), '[]')
FROM summaries JOIN pg_class c ON c.oid = root
