-- Returns one row with the snapshot and the end of the WAL, and then each table as the JSON of a `TableDefinition`.
WITH RECURSIVE
wanted AS (
    SELECT oid, xmin, cmin, relname, relnamespace, relkind, relispartition FROM pg_class
    WHERE oid = ANY ($oids) AND relkind IN ('r', 'p')
),
-- Each table, and its partitions at any level. A partition's columns are first changed when it is attached, so one whose
-- column is as old as its system columns was created as a partition.
tree(root, oid, link_xids, was_attached) AS (
    SELECT oid, oid, '{}'::int8[], false FROM wanted
    UNION ALL
    SELECT root, inhrelid, link_xids || i.xmin::text::int8, was_attached OR NOT EXISTS (
        SELECT FROM pg_attribute own JOIN pg_attribute system ON system.attrelid = own.attrelid AND system.attnum = -1
        WHERE own.attrelid = inhrelid AND own.attnum > 0 AND system.xmin = i.xmin
            AND own.xmin = system.xmin AND own.cmin = system.cmin)
    FROM tree JOIN pg_inherits i ON inhparent = tree.oid AND NOT inhdetachpending
        JOIN pg_class c ON c.oid = inhrelid AND c.relispartition
),
ancestors(root, oid, depth) AS (
    SELECT oid, oid, 0 FROM wanted WHERE relispartition
    UNION ALL
    SELECT root, inhparent, depth + 1 FROM ancestors JOIN pg_inherits ON inhrelid = ancestors.oid
),
stored_defaults AS (
    SELECT DISTINCT root, attname FROM tree JOIN pg_attribute ON attrelid = tree.oid WHERE atthasmissing
),
-- Each type in use, resolved through its domains and one level of arrays.
resolving(declared, type, modifier, is_array, depth) AS (
    SELECT DISTINCT atttypid, atttypid, -1, false, 0 FROM wanted JOIN pg_attribute ON attrelid = wanted.oid WHERE attnum > 0
    UNION ALL
    SELECT declared, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
        CASE modifier WHEN -1 THEN typtypmod ELSE modifier END, is_array OR typtype <> 'd', depth + 1
    FROM resolving JOIN pg_type t ON t.oid = type
    WHERE typtype = 'd'
        OR (typoutput = 'array_out'::regproc AND NOT is_array AND (SELECT typdelim FROM pg_type WHERE oid = t.typelem) = ',')
),
types AS MATERIALIZED (
    SELECT DISTINCT ON (declared) declared, modifier, is_array,
        CASE WHEN typtype = 'e' THEN 'enum'
            WHEN typnamespace = 'pg_catalog'::regnamespace OR (typtype = 'b' AND typname IN ('hstore', 'ltree')) THEN typname
            ELSE '' END AS base,
        ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder) AS labels,
        ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped ORDER BY 1) AS fields
    FROM resolving JOIN pg_type t ON t.oid = type ORDER BY declared, depth DESC
),
attributes AS (
    SELECT attrelid AS root,
        json_agg(json_build_object(
            'number', attnum,
            'column', json_build_object('name', a.attname, 'kind', 'other', 'details', json_build_object(
                'base', base, 'modifier', coalesce(nullif(atttypmod, -1), nullif(modifier, -1)), 'is_array', is_array,
                'labels', labels, 'is_required', attnotnull,
                'default', CASE WHEN atthasdef AND attgenerated = '' THEN
                    (SELECT pg_get_expr(adbin, 0) FROM pg_attrdef WHERE adrelid = attrelid AND adnum = attnum) END)),
            'type_oid', atttypid::int8, 'type_modifier', atttypmod, 'collation', attcollation::int8, 'type_fields', fields,
            'is_generated', attgenerated <> '', 'xid', a.xmin::text::int8, 'has_stored_default', s.root IS NOT NULL,
            'was_altered_after_table', a.xmin = wanted.xmin AND a.cmin::text::int8 > wanted.cmin::text::int8
        ) ORDER BY attnum) FILTER (WHERE NOT attisdropped) AS existing,
        json_agg(json_build_object('number', attnum, 'xid', a.xmin::text::int8) ORDER BY attnum)
            FILTER (WHERE attisdropped) AS dropped
    FROM wanted JOIN pg_attribute a ON attrelid = wanted.oid AND attnum > 0
        LEFT JOIN types ON declared = atttypid
        LEFT JOIN stored_defaults s ON s.root = attrelid AND s.attname = a.attname
    GROUP BY attrelid
),
-- TRUNCATE and VACUUM FULL both give a partition a new file. Only TRUNCATE leaves it without statistics, and only
-- TRUNCATE gives one of the next two file numbers to its TOAST table or to an index.
storage AS (
    SELECT root, json_agg(json_build_object(
        'oid', c.oid::int8, 'file', relfilenode::int8, 'link_xids', link_xids, 'was_attached', was_attached,
        'truncate_xid', CASE WHEN c.oid <> root AND relfilenode <> c.oid AND (reltuples < 0 OR EXISTS (
            SELECT FROM pg_class part
            WHERE part.oid = ANY (c.reltoastrelid || ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = c.oid))
                AND part.relfilenode::int8 - c.relfilenode::int8 IN (1, 2))) THEN c.xmin::text::int8 END
    ) ORDER BY c.oid) AS files
    FROM tree JOIN pg_class c USING (oid) WHERE relkind = 'r' GROUP BY root
),
indexes AS MATERIALIZED (
    SELECT indrelid AS root, indisprimary, indisreplident, indimmediate, i.relname, x.xmin::text::int8 AS xid,
        to_json(indkey[0:indnkeyatts - 1]::int2[]) AS key,
        NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY (indkey[0:indnkeyatts - 1])
            AND (NOT attnotnull OR attgenerated <> '')) AS is_always_sent
    FROM wanted JOIN pg_index x ON indrelid = wanted.oid JOIN pg_class i ON i.oid = indexrelid
    WHERE indisunique AND (indisvalid OR indisprimary) AND indpred IS NULL AND indexprs IS NULL
),
declared_keys AS (
    SELECT DISTINCT ON (root) * FROM indexes WHERE indisprimary OR is_always_sent ORDER BY root, indisprimary DESC, relname
),
other_keys AS (
    SELECT root, json_agg(json_build_object('columns', key, 'is_strict', indimmediate) ORDER BY key::text, indimmediate) AS keys
    FROM indexes WHERE NOT indisprimary GROUP BY root
),
tables AS (
    SELECT json_build_object(
        'oid', wanted.oid::int8,
        'name', json_build_object('schema', nspname, 'name', wanted.relname),
        'attributes', coalesce(existing, '[]'),
        'dropped_columns', coalesce(dropped, '[]'),
        'primary_key', CASE WHEN declared.indisprimary THEN declared.key ELSE '[]' END,
        'unique_index', CASE WHEN NOT declared.indisprimary THEN declared.key ELSE '[]' END,
        'identity_index', coalesce(identity.key, '[]'),
        'key_xid', coalesce(declared.xid, 0),
        'has_deferrable_key', coalesce(NOT declared.indimmediate, false),
        'other_keys', coalesce(other_keys.keys, '[]'),
        'is_partitioned', relkind = 'p',
        'parents', CASE WHEN relispartition THEN (
            SELECT coalesce(json_agg(json_build_object(
                'oid', c.oid::int8, 'name', json_build_object('schema', n.nspname, 'name', c.relname)) ORDER BY depth), '[]')
            FROM ancestors JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
            WHERE ancestors.root = wanted.oid AND depth > 0) ELSE '[]' END,
        'storage', coalesce(files, '[]'),
        'context_column', (
            SELECT convert_from(rtrim(tgargs, decode('00', 'hex')), getdatabaseencoding()) FROM pg_trigger
            WHERE tgrelid = wanted.oid AND tgname = 'outfall_track_context' AND tgnargs = 1 AND tgenabled <> 'D'),
        'is_from_extension', EXISTS (
            SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = wanted.oid AND deptype = 'e'
            UNION ALL
            SELECT FROM pg_depend WHERE classid = 'pg_namespace'::regclass AND objid = relnamespace AND deptype = 'e')
    )::text AS definition
    FROM wanted JOIN pg_namespace ON pg_namespace.oid = relnamespace
        LEFT JOIN attributes ON attributes.root = wanted.oid
        LEFT JOIN storage ON storage.root = wanted.oid
        LEFT JOIN other_keys ON other_keys.root = wanted.oid
        LEFT JOIN declared_keys declared ON declared.root = wanted.oid
        LEFT JOIN indexes identity ON identity.root = wanted.oid AND identity.indisreplident
)
SELECT * FROM (
    SELECT pg_current_snapshot()::text, pg_current_wal_insert_lsn() AS lsn UNION ALL SELECT definition, NULL FROM tables
) result ORDER BY lsn NULLS LAST
