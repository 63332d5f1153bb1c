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
-- The consumer's side: the inbox, the sequence guard and what waits for either. Apply it in the consumer's
-- database. The kits decide nothing themselves: each calls these functions in its handler's transaction.
--
-- Why it is correct. Whatever says that an event is done is written in the transaction that does its work, so
-- both happen or neither does. Each step on an entity first locks its row, so two instances take turns. While
-- an entity has anything parked, its new events are parked too, and only outfall.take hands them out.
--
-- `consumer` is {"service", "sandbox", "inbox", "replays", "guard", "first", "on_gap", "gap_timeout_ms",
-- "max_parked"}, where the baseline's sandbox is ''. `headers` holds names and values in turn.

CREATE TABLE IF NOT EXISTS outfall.inbox (
    service     text,
    sandbox     text,
    topic       text,                        -- two outboxes may give the same ids
    id          bytea,
    replay_id   bytea,                       -- empty: the event itself
    accepted_at timestamptz NOT NULL DEFAULT pg_catalog.now(),
    PRIMARY KEY (service, sandbox, topic, id, replay_id)
);
CREATE INDEX IF NOT EXISTS inbox_by_age ON outfall.inbox (service, accepted_at);
COMMENT ON TABLE outfall.inbox IS 'Outfall format 1';

-- A key on a topic that has numbers, or has something parked.
CREATE TABLE IF NOT EXISTS outfall.entities (
    entity    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    service   text NOT NULL,
    sandbox   text NOT NULL,
    topic     text NOT NULL,
    name      bytea NOT NULL,                -- the key, or the digest of a long one
    partition integer,                       -- of its last parked event
    done      int8multirange NOT NULL DEFAULT '{}',  -- the numbers that nothing waits for
    skipped   int8multirange NOT NULL DEFAULT '{}',  -- those among them that have never come
    newest_ms bigint,                        -- the latest timestamp of its numbered events
    state     text NOT NULL DEFAULT 'clear' CHECK (state IN ('clear', 'ready', 'gap', 'dead')),
    next      bigint,                        -- ready: the parked event whose turn it is
    gap       int8range,
    gap_since timestamptz,
    reported  bigint,                        -- the start of the last gap that was warned of
    UNIQUE (service, sandbox, topic, name)
);
CREATE INDEX IF NOT EXISTS entities_due ON outfall.entities (service, sandbox, state, gap_since)
    WHERE state IN ('ready', 'gap');
COMMENT ON TABLE outfall.entities IS 'Outfall format 1';

-- Whole records. A waiting one runs when its turn comes. A dead one has failed or reuses a number,
-- and holds its entity. One that is aside can have no turn, and holds nothing.
CREATE TABLE IF NOT EXISTS outfall.parked (
    number       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    entity       bigint NOT NULL,
    service      text NOT NULL,
    sandbox      text NOT NULL,
    state        text NOT NULL CHECK (state IN ('waiting', 'dead', 'aside', 'discarded')),
    sequence     bigint,                     -- NULL: its turn is by arrival
    id           bytea NOT NULL,
    topic        text NOT NULL,
    partition    integer NOT NULL,
    "offset"     bigint NOT NULL,
    timestamp_ms bigint NOT NULL,
    key          bytea,
    value        bytea,
    headers      bytea[] NOT NULL,
    cause        text,
    parked_at    timestamptz NOT NULL DEFAULT pg_catalog.now(),
    discarded_at timestamptz
);
CREATE INDEX IF NOT EXISTS parked_by_arrival ON outfall.parked (entity, number);
CREATE INDEX IF NOT EXISTS parked_by_sequence ON outfall.parked (entity, sequence);
CREATE INDEX IF NOT EXISTS parked_by_id ON outfall.parked (entity, id);
CREATE INDEX IF NOT EXISTS parked_by_service ON outfall.parked (service, sandbox, number) WHERE state <> 'discarded';
COMMENT ON TABLE outfall.parked IS 'Outfall format 1';

-- Short enough for an index.
CREATE OR REPLACE FUNCTION outfall.shorten(name bytea) RETURNS bytea
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN pg_catalog.length(name) > 200 THEN pg_catalog.sha256(name) ELSE name END
$$;

-- The last header of this name, or NULL if that is empty.
CREATE OR REPLACE FUNCTION outfall.header(headers bytea[], name bytea) RETURNS bytea
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    FOR at IN REVERSE pg_catalog.cardinality(headers) - 1 .. 1 BY 2 LOOP
        IF headers[at] = name THEN
            RETURN nullif(headers[at + 1], '');
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- A record without an id is known by its place.
CREATE OR REPLACE FUNCTION outfall.id_of(partition integer, "offset" bigint, headers bytea[]) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN outfall.shorten(coalesce(outfall.header(headers, 'id'), pg_catalog.format('@%s/%s', partition, "offset")::bytea));
END
$$;

-- Whether the id, or this replay of it, is new.
CREATE OR REPLACE FUNCTION outfall.note(consumer jsonb, topic text, id bytea, replay bytea) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO outfall.inbox VALUES (consumer ->> 'service', consumer ->> 'sandbox', topic, id, outfall.shorten(replay))
    ON CONFLICT DO NOTHING;
    RETURN FOUND;
END
$$;

-- The inbox alone: whether to do this event's work, in this transaction.
CREATE OR REPLACE FUNCTION outfall.accept(consumer jsonb, topic text, partition integer, "offset" bigint, headers bytea[])
RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    id     bytea := outfall.id_of(partition, "offset", headers);
    replay bytea := outfall.header(headers, 'replay-id');
BEGIN
    IF replay IS NULL THEN
        RETURN outfall.note(consumer, topic, id, '');
    ELSIF consumer -> 'replays' IS DISTINCT FROM 'true' THEN
        RETURN false;
    END IF;
    PERFORM outfall.note(consumer, topic, id, '');
    RETURN outfall.note(consumer, topic, id, replay);
END
$$;

-- The lowest number that is not done.
CREATE OR REPLACE FUNCTION outfall.turn(done int8multirange) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT pg_catalog.lower('{(,)}'::int8multirange - done)
$$;

CREATE OR REPLACE FUNCTION outfall.numbers(number bigint) RETURNS int8multirange
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN number IS NULL THEN '{}' ELSE pg_catalog.int8multirange(pg_catalog.int8range(number, number + 1)) END
$$;

-- Works out what an entity waits for, stores it, and returns its state. The caller holds its lock.
-- Here and below, a plan that was made while the tables were empty must not scan them once they have grown.
CREATE OR REPLACE FUNCTION outfall.review(e outfall.entities) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    oldest record;
    lowest record;
BEGIN
    e.next := NULL; e.gap := NULL; e.gap_since := NULL;
    IF e.state <> 'dead' THEN
        SELECT p.number, p.sequence, p.parked_at INTO oldest FROM outfall.parked p
        WHERE p.entity = e.entity AND p.state = 'waiting' ORDER BY p.entity, p.number LIMIT 1;
        IF NOT FOUND THEN
            e.state := 'clear';
        ELSIF oldest.sequence IS NULL THEN
            e.state := 'ready'; e.next := oldest.number;
        ELSE
            SELECT p.number, p.sequence INTO lowest FROM outfall.parked p
            WHERE p.entity = e.entity AND p.state = 'waiting' ORDER BY p.entity, p.sequence LIMIT 1;
            IF lowest.sequence <= outfall.turn(e.done) THEN
                e.state := 'ready'; e.next := lowest.number;
            ELSE
                e.state := 'gap'; e.gap := int8range(outfall.turn(e.done), lowest.sequence); e.gap_since := oldest.parked_at;
            END IF;
        END IF;
    END IF;
    IF e.state = 'clear' AND isempty(e.done) AND NOT EXISTS (SELECT FROM outfall.parked p WHERE p.entity = e.entity) THEN
        DELETE FROM outfall.entities t WHERE t.entity = e.entity;
    ELSE
        UPDATE outfall.entities t
        SET (partition, done, skipped, newest_ms, state, next, gap, gap_since)
          = (e.partition, e.done, e.skipped, e.newest_ms, e.state, e.next, e.gap, e.gap_since)
        WHERE t.entity = e.entity;
    END IF;
    RETURN e.state;
END
$$;

-- Locks an entity, and makes it if it is new.
CREATE OR REPLACE FUNCTION outfall.open_entity(service text, sandbox text, topic text, key bytea) RETURNS outfall.entities
LANGUAGE sql AS $$
    INSERT INTO outfall.entities (service, sandbox, topic, name) VALUES ($1, $2, $3, outfall.shorten($4))
    ON CONFLICT (service, sandbox, topic, name) DO UPDATE SET reported = entities.reported
    RETURNING *
$$;

CREATE OR REPLACE FUNCTION outfall.require_room(consumer jsonb) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    most bigint := consumer -> 'max_parked';
    span bigint;
BEGIN
    SELECT max(p.number) - min(p.number) + 1 INTO span FROM outfall.parked p
    WHERE p.service = consumer ->> 'service' AND p.sandbox = consumer ->> 'sandbox' AND p.state <> 'discarded';
    IF span >= most AND most <= (
        SELECT count(*) FROM outfall.parked p
        WHERE p.service = consumer ->> 'service' AND p.sandbox = consumer ->> 'sandbox' AND p.state <> 'discarded'
    ) THEN
        RAISE program_limit_exceeded USING MESSAGE = format(
            '%s events are parked, which is the limit. Raise max_parked, and see `outfall inbox list` for what they wait for.', most);
    END IF;
END
$$;

-- Decides on a record from Kafka. `intent` is one of:
--   handle  it is this version's
--   pass    it is another version's, and only its number counts
--   park    its handler has given up, so it is parked even where its turn has come
-- `verdict` is one of:
--   handle  do its work now, in this transaction
--   ready   its entity has something for outfall.take
--   aside   its number is wrong, and it is kept for a person to look at
--   done    there is nothing to do: it is a repeat, or it waits
CREATE OR REPLACE FUNCTION outfall.admit(
    consumer jsonb, intent text, topic text, partition integer, "offset" bigint, timestamp_ms bigint,
    key bytea, value bytea, headers bytea[],
    OUT verdict text, OUT entity bigint, OUT number bigint
)
LANGUAGE plpgsql SET enable_seqscan = off AS $$
#variable_conflict use_variable
DECLARE
    service  text := consumer ->> 'service';
    sandbox  text := consumer ->> 'sandbox';
    is_noted boolean := consumer -> 'inbox' = 'true' AND intent <> 'pass';
    id       bytea := outfall.id_of(partition, "offset", headers);
    replay   bytea := outfall.header(headers, 'replay-id');
    name     bytea := outfall.shorten(coalesce(key, '\xff'::bytea || id));
    is_new   boolean;
    state    text := 'waiting';
    numeral  text;
    sequence bigint;
    cause    text;
    e        outfall.entities;
BEGIN
    verdict := 'done';
    IF consumer -> 'guard' = 'true' AND key IS NOT NULL THEN
        numeral := encode(outfall.header(headers, 'sequence'), 'escape');
        IF numeral ~ '^[0-9]{1,18}$' THEN
            sequence := numeral;
        ELSIF numeral IS NOT NULL THEN
            cause := 'its sequence header is not a whole number';
        END IF;
    END IF;
    IF intent = 'pass' AND (sequence IS NULL OR replay IS NOT NULL) THEN
        RETURN;
    END IF;
    SELECT * INTO e FROM outfall.entities t
    WHERE (t.service, t.sandbox, t.topic, t.name) = (service, sandbox, topic, name) FOR UPDATE;

    IF is_noted THEN
        -- A replay of a number that later ones wait for stands for its original, so it needs no consent.
        IF replay IS NOT NULL AND NOT sequence <@ e.done AND EXISTS (
            SELECT FROM outfall.parked p WHERE p.entity = e.entity AND p.sequence > sequence AND p.state = 'waiting'
        ) THEN
            PERFORM outfall.note(consumer, topic, id, replay);
            is_new := outfall.note(consumer, topic, id, '');
        ELSE
            is_new := outfall.accept(consumer, topic, partition, "offset", headers);
            IF replay IS NOT NULL AND (NOT is_new OR sequence <@ e.done) THEN
                sequence := NULL;
            END IF;
        END IF;
        IF NOT is_new AND (sequence IS NULL OR sequence <@ e.done) THEN
            RETURN;
        ELSIF NOT is_new THEN
            -- It is parked, or was handled before there was a guard. Either way nothing waits for its number.
            intent := 'pass';
        END IF;
    END IF;
    IF e.entity IS NULL AND (sequence IS NOT NULL OR cause IS NOT NULL OR intent = 'park') THEN
        e := outfall.open_entity(service, sandbox, topic, name);
    ELSIF e.entity IS NULL THEN
        verdict := 'handle';
        RETURN;
    END IF;
    entity := e.entity;

    IF sequence IS NOT NULL AND NOT lower_inf(e.done) THEN
        e.done := e.done + int8multirange(int8range(NULL, coalesce(CASE WHEN sandbox = '' THEN (consumer ->> 'first')::bigint END, sequence)));
        e.skipped := e.done;
    END IF;
    IF intent = 'pass' THEN
        e.done := e.done + outfall.numbers(sequence);
        e.skipped := e.skipped - outfall.numbers(sequence);
        e.newest_ms := greatest(e.newest_ms, timestamp_ms);
        IF outfall.review(e) = 'ready' THEN
            verdict := 'ready';
        END IF;
        RETURN;
    END IF;

    IF sequence <@ e.skipped THEN
        e.skipped := e.skipped - outfall.numbers(sequence);
        -- It is in time unless the guard has handed out a later one.
        IF (lower((e.done - e.skipped) * int8multirange(int8range(sequence + 1, NULL))) < outfall.turn(e.done)) IS NOT TRUE THEN
            e.done := e.done - outfall.numbers(sequence);
        ELSE
            cause := 'it came after the guard had gone past its number';
        END IF;
    ELSIF sequence <@ e.done OR (e.state <> 'clear' AND sequence IS NOT NULL AND EXISTS (
        SELECT FROM outfall.parked p WHERE p.entity = entity AND p.sequence = sequence
    )) THEN
        -- A repeat has its first copy's timestamp, so a newer event that the inbox does not know is none.
        IF NOT (is_noted AND replay IS NULL AND timestamp_ms > e.newest_ms AND outfall.header(headers, 'id') IS NOT NULL) THEN
            RETURN;
        END IF;
        cause := 'an earlier event had its number';
        state := 'dead';
    END IF;
    IF (e.state <> 'clear' OR cause IS NOT NULL) AND EXISTS (
        SELECT FROM outfall.parked p
        WHERE p.entity = entity AND p.id = id AND outfall.header(p.headers, 'replay-id') IS NOT DISTINCT FROM replay
    ) THEN
        RETURN;
    END IF;

    IF state = 'dead' THEN
        sequence := NULL;
        e.state := state;
    ELSIF cause IS NOT NULL THEN
        sequence := NULL;
        state := 'aside';
    ELSIF sequence IS NOT NULL THEN
        e.newest_ms := greatest(e.newest_ms, timestamp_ms);
    END IF;
    IF cause IS NULL AND intent = 'handle' AND e.state = 'clear' AND coalesce(sequence = outfall.turn(e.done), true) THEN
        UPDATE outfall.entities t SET (done, skipped, newest_ms) = (e.done + outfall.numbers(sequence), e.skipped, e.newest_ms)
        WHERE t.entity = entity AND sequence IS NOT NULL;
        verdict := 'handle';
        RETURN;
    END IF;

    -- What closes a gap makes room, so it is never refused.
    IF (sequence = lower(e.gap)) IS NOT TRUE THEN
        PERFORM outfall.require_room(consumer);
    END IF;
    INSERT INTO outfall.parked AS p
        (entity, service, sandbox, state, sequence, id, topic, partition, "offset", timestamp_ms, key, value, headers, cause)
    VALUES (entity, service, sandbox, state, sequence, id,
            topic, partition, "offset", timestamp_ms, key, value, headers, cause)
    RETURNING p.number INTO number;
    e.partition := partition;
    verdict := CASE outfall.review(e) WHEN 'ready' THEN 'ready' ELSE 'done' END;
    IF cause IS NOT NULL THEN
        verdict := 'aside';
    END IF;
END
$$;

-- The parked event whose turn it is, if any. Do its work in this transaction.
CREATE OR REPLACE FUNCTION outfall.take(entity bigint) RETURNS SETOF outfall.parked
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    e     outfall.entities;
    event outfall.parked;
BEGIN
    SELECT * INTO e FROM outfall.entities t WHERE t.entity = take.entity FOR UPDATE;
    IF e.state = 'ready' THEN
        DELETE FROM outfall.parked p WHERE p.number = e.next RETURNING * INTO event;
        e.done := e.done + outfall.numbers(event.sequence);
        e.skipped := e.skipped - outfall.numbers(event.sequence);
        PERFORM outfall.review(e);
        IF event.number IS NOT NULL THEN
            RETURN NEXT event;
        END IF;
    END IF;
END
$$;

-- Makes a dead letter of the parked event whose turn it is. False: another instance has dealt with it.
CREATE OR REPLACE FUNCTION outfall.bury(entity bigint, number bigint, cause text) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    UPDATE outfall.entities t SET state = 'dead', next = NULL WHERE t.entity = bury.entity AND t.next = bury.number;
    IF FOUND THEN
        UPDATE outfall.parked p SET state = 'dead', cause = bury.cause WHERE p.number = bury.number;
    END IF;
    RETURN FOUND;
END
$$;

-- Stops waiting for these numbers. One that comes after all is handled if it is still in time, and else kept aside.
CREATE OR REPLACE FUNCTION outfall.skip(service text, sandbox text, topic text, key bytea, numbers int8range) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    e outfall.entities := outfall.open_entity(service, sandbox, topic, key);
BEGIN
    e.skipped := e.skipped + (int8multirange(numbers) - e.done);
    e.done := e.done + int8multirange(numbers);
    PERFORM outfall.review(e);
END
$$;

-- What needs doing without a new record: the entities that are ready, and gaps that have timed out.
-- A place is 'TOPIC/PARTITION'. `settled` are those that have been read for a whole time-out, so that time in
-- which nobody was reading does not count. A complaint is to be logged, or under on_gap = 'fail' to stop with.
CREATE OR REPLACE FUNCTION outfall.sweep(consumer jsonb, places text[], settled text[])
RETURNS TABLE (entity bigint, topic text, partition integer, name bytea, complaint text)
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    on_gap text := consumer ->> 'on_gap';
    e      outfall.entities;
BEGIN
    FOR e IN
        SELECT * FROM outfall.entities t
        WHERE t.service = consumer ->> 'service' AND t.sandbox = consumer ->> 'sandbox' AND t.state = 'gap'
          AND t.gap_since <= now() - (consumer ->> 'gap_timeout_ms')::bigint * interval '1 ms'
          AND t.topic || '/' || t.partition = ANY (settled)
          AND (on_gap <> 'wait' OR t.reported IS DISTINCT FROM lower(t.gap))
        LIMIT 1000 FOR UPDATE SKIP LOCKED
    LOOP
        IF on_gap = 'skip' THEN
            PERFORM outfall.skip(e.service, e.sandbox, e.topic, e.name, e.gap);
        ELSE
            UPDATE outfall.entities t SET reported = lower(e.gap) WHERE t.entity = e.entity;
        END IF;
        RETURN QUERY SELECT e.entity, e.topic, e.partition, e.name, format(
            'an entity of %s [%s] has waited %s s for the numbers %s to %s. %s',
            e.topic, e.partition, round(extract(epoch FROM now() - e.gap_since)), lower(e.gap), upper(e.gap) - 1,
            CASE on_gap WHEN 'skip' THEN 'They are skipped.' ELSE 'See `outfall inbox list`, and replay or skip them.' END);
    END LOOP;
    RETURN QUERY
        SELECT t.entity, t.topic, t.partition, t.name, NULL::text FROM outfall.entities t
        WHERE t.service = consumer ->> 'service' AND t.sandbox = consumer ->> 'sandbox' AND t.state = 'ready'
          AND t.topic || '/' || t.partition = ANY (places)
        LIMIT 1000;
END
$$;

-- Has an event that is dead or aside run again, or gives it up. Either way its entity goes on.
-- A discarded event's row stays as the record of it.
CREATE OR REPLACE FUNCTION outfall.resolve(number bigint, is_retried boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    e     outfall.entities;
    event outfall.parked;
BEGIN
    SELECT * INTO e FROM outfall.entities t
    WHERE t.entity = (SELECT p.entity FROM outfall.parked p WHERE p.number = resolve.number) FOR UPDATE;
    SELECT * INTO event FROM outfall.parked p WHERE p.number = resolve.number AND p.state IN ('dead', 'aside');
    IF NOT FOUND THEN
        RETURN false;
    ELSIF is_retried THEN
        UPDATE outfall.parked p SET state = 'waiting', cause = NULL WHERE p.number = event.number;
    ELSE
        UPDATE outfall.parked p SET state = 'discarded', discarded_at = now() WHERE p.number = event.number;
        e.done := e.done + outfall.numbers(event.sequence);
    END IF;
    IF NOT EXISTS (SELECT FROM outfall.parked p WHERE p.entity = e.entity AND p.state = 'dead') THEN
        e.state := 'ready';
    END IF;
    PERFORM outfall.review(e);
    RETURN true;
END
$$;

-- Forgets up to `most` ids that were accepted more than `keep` ago, and returns how many.
CREATE OR REPLACE FUNCTION outfall.prune_inbox(service text, keep interval, most integer DEFAULT 10000) RETURNS bigint
LANGUAGE sql AS $$
    WITH gone AS (
        DELETE FROM outfall.inbox WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM outfall.inbox i WHERE i.service = $1 AND i.accepted_at < pg_catalog.now() - $2 LIMIT $3
        )) RETURNING 1
    )
    SELECT pg_catalog.count(*) FROM gone
$$;
-- Routing keys for ordinary tables, and events without a table.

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
LANGUAGE plpgsql AS $$
DECLARE
    event_id uuid := pg_catalog.gen_random_uuid();
    baggage  text := pg_catalog.current_setting('outfall.baggage', true);
BEGIN
    IF aggregatetype IS NULL OR prefix IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'outfall.emit_message needs an aggregatetype and a prefix';
    END IF;
    IF coalesce(metadata, 'null') = 'null' AND baggage <> '' THEN
        metadata := pg_catalog.jsonb_build_object('baggage', baggage);
    END IF;
    PERFORM pg_catalog.pg_logical_emit_message(true, prefix, pg_catalog.convert_to(pg_catalog.json_build_object(
        'id', event_id, 'aggregatetype', aggregatetype, 'aggregateid', aggregateid, 'type', type,
        'payload', payload::text, 'metadata', metadata)::text, 'UTF8'));
    RETURN event_id;
END
$$;
