-- The context of a transaction: its W3C baggage, which holds the routing key, and its W3C trace context.
--
-- The context is kept in the settings outfall.baggage, outfall.traceparent and outfall.tracestate. They end with the
-- transaction, so a pooled connection cannot carry them into another request. The kits set the last two directly,
-- because a kit must also work in a database that does not have these functions.

-- Apply this file before the others. Their triggers call its functions as soon as they are replaced.

-- Sets the baggage for the later events of this transaction, such as 'routing-key=k7,tenant=acme'.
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

-- Sets the trace context for the later events of this transaction.
-- It writes no WAL message. Almost every request has a trace, so even transactions that only read would write WAL.
CREATE OR REPLACE FUNCTION outfall.set_trace(traceparent text, tracestate text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_catalog.set_config('outfall.traceparent', coalesce(traceparent, ''), true);
    PERFORM pg_catalog.set_config('outfall.tracestate', coalesce(tracestate, ''), true);
END
$$;

-- Returns the baggage `own`, followed by the members of `other` whose names it does not have. All spellings of the
-- routing key count as one name. For example, 'a=1' and 'a=2,b=2' give 'a=1,b=2'.
CREATE OR REPLACE FUNCTION outfall.merge_baggage(own text, other text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    WITH members AS (
        SELECT list.is_own, part.member, part.place,
            pg_catalog.regexp_replace(
                pg_catalog.substring(part.member, '^[[:space:]]*([^[:space:]=]+)[[:space:]]*=[[:space:]]*[^[:space:];]'),
                '^(sd-routing-key|routing[-_]?key)$', 'routing-key', 'i') AS name
        FROM (VALUES (true, own), (false, other)) list (is_own, baggage),
            pg_catalog.string_to_table(list.baggage, ',') WITH ORDINALITY part (member, place)
    )
    SELECT pg_catalog.string_agg(member, ',' ORDER BY is_own DESC, place) FROM members
    WHERE is_own OR name NOT IN (SELECT name FROM members WHERE is_own AND name IS NOT NULL)
$$;

-- Adds a context to an event's metadata. The event's own members win, also inside its baggage. An event that has
-- its own traceparent does not get the tracestate, which belongs to another trace.
CREATE OR REPLACE FUNCTION outfall.merge_context(metadata jsonb, baggage text, traceparent text, tracestate text)
RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    context jsonb := jsonb_strip_nulls(jsonb_build_object(
        'baggage', nullif(baggage, ''),
        'traceparent', nullif(traceparent, ''),
        'tracestate', CASE WHEN traceparent <> '' THEN nullif(tracestate, '') END));
    content text;
    own     record;
BEGIN
    IF context = '{}' THEN
        RETURN metadata;
    ELSIF coalesce(metadata, 'null') = 'null' THEN
        RETURN context;
    END IF;

    -- A JSON string holds one of the other formats of a metadata column. These tests mirror those of the connector.
    IF jsonb_typeof(metadata) = 'string' THEN
        content := btrim(metadata #>> '{}', E' \t\r\n');
        IF starts_with(content, '{') OR starts_with(content, '[') THEN
            BEGIN
                metadata := content::jsonb;
            EXCEPTION WHEN data_exception THEN
                RETURN metadata;
            END;
        ELSIF content ~* E'[\r\n]|^(baggage|traceparent|tracestate) *=|^#[^=]* [^=]*$' THEN
            -- In Java's Properties, the last line with a name wins.
            IF content ~* E'(^|[\r\n]) *traceparent' THEN
                context := context - 'traceparent' - 'tracestate';
            END IF;
            -- Its baggage lines are joined, so the context's routing key must go if the event has one.
            IF content ~* 'routing[-_]?key *=' THEN
                context := context || jsonb_build_object('baggage',
                    regexp_replace(coalesce(baggage, ''), '(^|,) *(sd-)?routing[-_]?key *=[^,]*', '', 'gi'));
            END IF;
            RETURN to_jsonb(concat((SELECT string_agg(key || '=' || value || E'\n', '') FROM jsonb_each_text(context)), content));
        ELSIF strpos(content, '=') > 0 AND NOT (content ~ '^[-+/_0-9A-Za-z]{14,}==?$' AND length(content) % 4 = 0) THEN
            metadata := jsonb_build_object('baggage', content);
        ELSE
            metadata := jsonb_build_object('routing-key', content);
        END IF;
    END IF;
    IF jsonb_typeof(metadata) IN ('number', 'boolean', 'array') THEN
        RETURN metadata;
    END IF;

    FOR own IN
        SELECT key, lower(btrim(key)) AS name, value FROM jsonb_each_text(metadata)
        WHERE context ? lower(btrim(key))
    LOOP
        IF coalesce(own.value, '') = '' THEN
            metadata := metadata - own.key;
        ELSIF own.name = 'baggage' THEN
            metadata := metadata || jsonb_build_object(own.key, outfall.merge_baggage(own.value, baggage));
            context := context - 'baggage';
        ELSE
            context := context - own.name - 'tracestate';
        END IF;
    END LOOP;
    RETURN context || metadata;
END
$$;

-- Adds this transaction's context to an event's metadata.
CREATE OR REPLACE FUNCTION outfall.with_context(metadata jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT outfall.merge_context(
        metadata,
        pg_catalog.current_setting('outfall.baggage', true),
        pg_catalog.current_setting('outfall.traceparent', true),
        pg_catalog.current_setting('outfall.tracestate', true))
$$;

-- Triggers call these for every role that writes events. They touch no table, so every role may run them, even
-- where ALTER DEFAULT PRIVILEGES says otherwise.
GRANT EXECUTE ON FUNCTION outfall.merge_baggage, outfall.merge_context, outfall.with_context TO PUBLIC;
