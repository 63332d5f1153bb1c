-- The inbox, the sequence guard and parked events, for the consumer kits. Apply this in the consumer's database.
-- The kits make no decisions themselves. Each calls these functions in its handler's transaction.
--
-- Why it is correct:
-- * The record that an event is done is written in the transaction that does the event's work. So either both
--   happen or neither does.
-- * Each step on an entity first locks the entity's row, so two instances of a consumer take turns.
-- * While an entity has an event that is waiting or dead, its new events are parked too, and only outfall.take
--   hands them out. So no event overtakes another, except as follows.
--
-- A record with a routing key is *tagged*. It comes from a test, and its number may be the entity's own (the sandbox
-- shares the producer's database) or belong to another series (the sandbox has its own). So:
-- * A tagged record only *borrows* its number. It fills a gap, but an untagged record with that number is still handled.
-- * A tagged record whose number is already done is handled at once. Its id shows whether it is a duplicate.
-- * A tagged record that comes early waits for its turn, but no untagged record waits for it.
-- * If the handler gives up on a tagged record, that record blocks its entity only if it came in its turn.
--
-- The argument `consumer` is a JSON object with the members "service", "sandbox", "inbox", "replays", "guard",
-- "first", "on_gap", "gap_timeout_ms" and "max_parked". The baseline's sandbox is ''.
-- The argument `headers` alternates between names and values.

-- The ids of the events that the consumer has accepted.
CREATE TABLE IF NOT EXISTS outfall.inbox (
    service     text,
    sandbox     text,
    topic       text,                        -- part of the key, because two outboxes may use the same ids
    id          bytea,
    replay_id   bytea,                       -- empty for the original event
    accepted_at timestamptz NOT NULL DEFAULT pg_catalog.now(),
    PRIMARY KEY (service, sandbox, topic, id, replay_id)
);
CREATE INDEX IF NOT EXISTS inbox_by_age ON outfall.inbox (service, accepted_at);
COMMENT ON TABLE outfall.inbox IS 'Outfall format 1';

-- An entity is one key on one topic. It has a row here if it has sequence numbers or parked events.
CREATE TABLE IF NOT EXISTS outfall.entities (
    entity    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    service   text NOT NULL,
    sandbox   text NOT NULL,
    topic     text NOT NULL,
    name      bytea NOT NULL,                -- the key, or the digest of a long one
    partition integer,                       -- the partition of the last parked event
    done      int8multirange NOT NULL DEFAULT '{}',  -- the sequence numbers that no event has to wait for
    skipped   int8multirange NOT NULL DEFAULT '{}',  -- the numbers in `done` that have never arrived
    newest_ms bigint,                        -- the latest commit time of any untagged event with a sequence number
    state     text NOT NULL DEFAULT 'clear' CHECK (state IN ('clear', 'ready', 'gap', 'dead')),
    next      bigint,                        -- in the state 'ready', the parked event to handle next
    gap       int8range,
    gap_since timestamptz,
    reported  bigint,                        -- the first number of the last gap that was reported
    UNIQUE (service, sandbox, topic, name)
);
-- `borrowed` has the numbers in `done` that only tagged records have had.
-- ADD COLUMN IF NOT EXISTS would lock the table against running consumers each time that this file is applied.
DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_catalog.pg_attribute WHERE attrelid = 'outfall.entities'::regclass AND attname = 'borrowed') THEN
        ALTER TABLE outfall.entities ADD COLUMN borrowed int8multirange NOT NULL DEFAULT '{}';
    END IF;
END
$$;
CREATE INDEX IF NOT EXISTS entities_due ON outfall.entities (service, sandbox, state, gap_since)
    WHERE state IN ('ready', 'gap');
COMMENT ON TABLE outfall.entities IS 'Outfall format 1';

-- Copies of the Kafka records that cannot be handled yet. `state` is one of:
--   waiting    the event is handled when its turn comes
--   dead       its handler failed, or it reuses a sequence number; it blocks its entity
--   aside      it can never be handled in order, or it is tagged and failed out of turn; it blocks nothing
--   discarded  a person gave it up
CREATE TABLE IF NOT EXISTS outfall.parked (
    number       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    entity       bigint NOT NULL,
    service      text NOT NULL,
    sandbox      text NOT NULL,
    state        text NOT NULL CHECK (state IN ('waiting', 'dead', 'aside', 'discarded')),
    sequence     bigint,                     -- NULL if the event is handled in order of arrival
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

-- Replaces a long value with its digest, so that it fits into an index.
CREATE OR REPLACE FUNCTION outfall.shorten(name bytea) RETURNS bytea
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN pg_catalog.length(name) > 200 THEN pg_catalog.sha256(name) ELSE name END
$$;

-- Returns the value of the last header with this name. Returns NULL if there is none, or if that value is empty.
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

-- Returns whether a record has a routing key, by the rules of the kits' gates.
CREATE OR REPLACE FUNCTION outfall.is_tagged(headers bytea[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    name text;
BEGIN
    FOR at IN 1 .. pg_catalog.cardinality(headers) - 1 BY 2 LOOP
        -- 7 and 11 are the lengths of the two names below. This test rejects most other headers cheaply.
        CONTINUE WHEN pg_catalog.length(headers[at]) NOT IN (7, 11);
        name := pg_catalog.lower(pg_catalog.encode(headers[at], 'escape') COLLATE "C");
        IF name = 'routing-key' AND headers[at + 1] <> '' THEN
            RETURN true;
        -- The pattern matches a well-formed member such as `routing-key=k7`. Its class lists the characters of a value.
        ELSIF name = 'baggage' AND pg_catalog.encode(headers[at + 1], 'escape') COLLATE "C"
            ~ E'(^|,)[ \t]*(sd-)?routing-key[ \t]*=[ \t]*([]!#$&-+./0-:<-[^-~-]|%[0-9A-Fa-f]{2})+[ \t]*([,;]|$)'
        THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END
$$;
-- A consumer's role must be able to run the helper functions that an upgrade adds, even where ALTER DEFAULT PRIVILEGES
-- says otherwise. They run with the caller's own permissions.
GRANT EXECUTE ON FUNCTION outfall.is_tagged TO PUBLIC;

-- Returns a record's id. A record without an id header is identified by its partition and offset.
-- A sandbox's own database may give a tagged record the same id as a real event, unless ids are UUIDs. So any other
-- id of a tagged record gets a suffix.
CREATE OR REPLACE FUNCTION outfall.id_of(partition integer, "offset" bigint, headers bytea[]) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
DECLARE
    id           bytea := outfall.header(headers, 'id');
    uuid_pattern text := '^"?[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"?$';
BEGIN
    IF id IS NULL THEN
        RETURN pg_catalog.format('@%s/%s', partition, "offset")::bytea;
    ELSIF pg_catalog.encode(id, 'escape') !~* uuid_pattern AND outfall.is_tagged(headers) THEN
        id := id || '\x00'::bytea || 'tagged'::bytea;
    END IF;
    RETURN outfall.shorten(id);
END
$$;

-- Adds the id, or this replay of it, to the inbox. Returns true if it was not there yet.
CREATE OR REPLACE FUNCTION outfall.note(consumer jsonb, topic text, id bytea, replay bytea) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO outfall.inbox VALUES (consumer ->> 'service', consumer ->> 'sandbox', topic, id, outfall.shorten(replay))
    ON CONFLICT DO NOTHING;
    RETURN FOUND;
END
$$;

-- The inbox without the guard. Returns true if the caller should handle the event, in this transaction.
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

-- Returns the sequence number whose turn it is, which is the lowest that is not done.
CREATE OR REPLACE FUNCTION outfall.turn(done int8multirange) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT pg_catalog.lower('{(,)}'::int8multirange - done)
$$;

-- Returns the set that contains only this number, or the empty set for NULL.
CREATE OR REPLACE FUNCTION outfall.numbers(number bigint) RETURNS int8multirange
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN number IS NULL THEN '{}' ELSE pg_catalog.int8multirange(pg_catalog.int8range(number, number + 1)) END
$$;

-- Returns the entity with this number done. A tagged record only borrows the number, and an untagged one uses it up.
CREATE OR REPLACE FUNCTION outfall.mark_done(e outfall.entities, number bigint, is_tagged boolean) RETURNS outfall.entities
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    just_this int8multirange := outfall.numbers(number);
BEGIN
    IF NOT is_tagged THEN
        e.borrowed := e.borrowed - just_this;
    ELSIF number <@ e.skipped OR NOT number <@ e.done THEN
        e.borrowed := e.borrowed + just_this;
    END IF;
    e.done := e.done + just_this;
    e.skipped := e.skipped - just_this;
    RETURN e;
END
$$;
GRANT EXECUTE ON FUNCTION outfall.mark_done TO PUBLIC;

-- Works out what an entity is waiting for, saves the entity, and returns its state. The caller must hold its lock.
-- This and the functions below set enable_seqscan = off. Otherwise a plan that was cached while the tables were
-- empty would keep scanning them after they have grown.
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
            -- Of two records with one number, the untagged one goes first, so the tagged one cannot block it.
            SELECT p.number, p.sequence INTO lowest FROM outfall.parked p
            WHERE p.entity = e.entity AND p.state = 'waiting' AND p.sequence = (
                SELECT o.sequence FROM outfall.parked o
                WHERE o.entity = e.entity AND o.state = 'waiting' ORDER BY o.entity, o.sequence LIMIT 1
            ) ORDER BY outfall.is_tagged(p.headers), p.number LIMIT 1;
            IF lowest.sequence <= outfall.turn(e.done) THEN
                e.state := 'ready'; e.next := lowest.number;
            ELSE
                e.state := 'gap'; e.gap := int8range(outfall.turn(e.done), lowest.sequence); e.gap_since := oldest.parked_at;
                -- No untagged record waits for a tagged one, and its gap is timed from its own arrival.
                SELECT p.number, p.sequence, p.parked_at INTO oldest FROM outfall.parked p
                WHERE p.entity = e.entity AND p.state = 'waiting' AND NOT outfall.is_tagged(p.headers)
                ORDER BY p.entity, p.number LIMIT 1;
                IF FOUND AND oldest.sequence IS NULL THEN
                    e.state := 'ready'; e.next := oldest.number; e.gap := NULL; e.gap_since := NULL;
                ELSIF FOUND THEN
                    e.gap_since := oldest.parked_at;
                END IF;
            END IF;
        END IF;
    END IF;
    IF e.state = 'clear' AND isempty(e.done) AND NOT EXISTS (SELECT FROM outfall.parked p WHERE p.entity = e.entity) THEN
        DELETE FROM outfall.entities t WHERE t.entity = e.entity;
    ELSE
        UPDATE outfall.entities t
        SET (partition, done, skipped, borrowed, newest_ms, state, next, gap, gap_since)
          = (e.partition, e.done, e.skipped, e.borrowed, e.newest_ms, e.state, e.next, e.gap, e.gap_since)
        WHERE t.entity = e.entity;
    END IF;
    RETURN e.state;
END
$$;

-- Locks and returns an entity, and creates it if it is new.
CREATE OR REPLACE FUNCTION outfall.open_entity(service text, sandbox text, topic text, key bytea) RETURNS outfall.entities
LANGUAGE sql AS $$
    INSERT INTO outfall.entities (service, sandbox, topic, name) VALUES ($1, $2, $3, outfall.shorten($4))
    ON CONFLICT (service, sandbox, topic, name) DO UPDATE SET reported = entities.reported
    RETURNING *
$$;

-- Raises an error if the consumer has max_parked events parked. It counts them only if their numbers span that many.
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

-- Returns the entity with its first number settled, given the number of a record that has just arrived.
-- A baseline without the option `first` starts at the first number that it sees. If that record was tagged, it may
-- belong to another series, so the first untagged record settles the start again.
CREATE OR REPLACE FUNCTION outfall.settle_start(e outfall.entities, consumer jsonb, sequence bigint, is_tagged boolean)
RETURNS outfall.entities
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    is_baseline      boolean := consumer ->> 'sandbox' = '';
    first            bigint := CASE WHEN is_baseline THEN (consumer ->> 'first')::bigint END;
    before_start     int8multirange := int8multirange(int8range(NULL, coalesce(first, sequence)));
    has_start        boolean := lower_inf(e.done);
    -- newest_ms is NULL until the entity has had an untagged record with a number.
    must_settle_again boolean := is_baseline AND first IS NULL AND NOT is_tagged AND e.newest_ms IS NULL;
    before_old_start int8multirange;
BEGIN
    IF has_start AND NOT must_settle_again THEN
        RETURN e;
    END IF;
    before_old_start := coalesce((SELECT int8multirange(part) FROM unnest(e.skipped) part WHERE lower_inf(part)), '{}');
    e.done := e.done - before_old_start + before_start;
    e.skipped := e.done - e.borrowed;
    RETURN e;
END
$$;
GRANT EXECUTE ON FUNCTION outfall.settle_start TO PUBLIC;

-- Decides what to do with a record from Kafka. `intent` is one of:
--   handle  the record belongs to this version of the consumer
--   pass    the record belongs to another version, so only its sequence number is recorded
--   park    the handler has given up on the record, so it is parked even if its turn has come
-- `verdict` is one of:
--   handle  handle the event in this transaction
--   ready   the entity has a parked event whose turn has come, so call outfall.take
--   aside   the event's sequence number is wrong, and the event is parked for a person to look at
--   done    there is nothing to do, because the event is a duplicate or is waiting for its turn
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
    is_tagged boolean := false;
    state    text := 'waiting';
    numeral  text;
    sequence bigint;
    cause    text;
    e        outfall.entities;
    -- A duplicate is published later than the original, but has the same commit time.
    -- If that header is missing or malformed, the record's timestamp is used instead.
    commit_time text := encode(outfall.header(headers, 'commit-time'), 'escape');
    commit_ms   bigint := CASE WHEN commit_time ~ '^[0-9]{1,15}$' THEN commit_time::bigint ELSE timestamp_ms END;
BEGIN
    verdict := 'done';
    IF consumer -> 'guard' = 'true' AND key IS NOT NULL THEN
        numeral := encode(outfall.header(headers, 'sequence'), 'escape');
        IF numeral ~ '^[0-9]{1,18}$' THEN
            sequence := numeral;
            is_tagged := outfall.is_tagged(headers);
            -- A tagged record's number does not show whether it is a duplicate, so it always needs the inbox.
            is_noted := is_noted OR (is_tagged AND intent <> 'pass');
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
        -- A replay that fills a gap takes the place of the missing original. So it is accepted even if the
        -- consumer does not accept replays. A borrowed number is a gap for an untagged record.
        IF replay IS NOT NULL AND ((NOT is_tagged AND sequence <@ e.borrowed) OR (NOT sequence <@ e.done AND EXISTS (
            SELECT FROM outfall.parked p WHERE p.entity = e.entity AND p.sequence > sequence AND p.state = 'waiting'
        ))) THEN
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
            -- The inbox knows the event, so it is parked, or was handled before the guard was turned on.
            -- Either way, later events need not wait for its number.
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

    IF sequence IS NOT NULL THEN
        e := outfall.settle_start(e, consumer, sequence, is_tagged);
    END IF;
    IF intent = 'pass' THEN
        -- A parked tagged record must not borrow its number through a duplicate, or it would no longer be in its turn.
        IF NOT (is_tagged AND EXISTS (SELECT FROM outfall.parked p WHERE p.entity = entity AND p.id = id)) THEN
            e := outfall.mark_done(e, sequence, is_tagged);
        END IF;
        IF NOT is_tagged THEN
            e.newest_ms := greatest(e.newest_ms, commit_ms);
        END IF;
        IF outfall.review(e) = 'ready' THEN
            verdict := 'ready';
        END IF;
        RETURN;
    END IF;

    IF is_tagged AND sequence <@ e.done THEN
        -- Without an id, nothing shows that this is not a duplicate.
        IF outfall.header(headers, 'id') IS NULL AND NOT sequence <@ e.skipped THEN
            RETURN;
        END IF;
        e := outfall.mark_done(e, sequence, is_tagged);
        IF intent = 'handle' THEN
            PERFORM outfall.review(e);
            verdict := 'handle';
            RETURN;
        END IF;
        state := 'aside';
    ELSIF is_tagged THEN
        -- The record is in its turn if its number is next, or if it follows a parked event that is in its turn.
        -- An early one borrows its number at once, which is how outfall.bury knows that it must block nothing.
        IF sequence > outfall.turn(e.done) AND (e.state = 'gap' OR sequence - 1 <@ e.borrowed OR NOT EXISTS (
            SELECT FROM outfall.parked p WHERE p.entity = entity AND p.sequence = sequence - 1
        )) THEN
            e := outfall.mark_done(e, sequence, is_tagged);
        END IF;
    ELSIF sequence <@ e.borrowed THEN
        e.borrowed := e.borrowed - outfall.numbers(sequence);
        e.done := e.done - outfall.numbers(sequence);
    ELSIF sequence <@ e.skipped THEN
        e.skipped := e.skipped - outfall.numbers(sequence);
        -- The number was skipped. The event can still be handled in order, unless a later one has been handed out.
        IF (lower((e.done - e.skipped - e.borrowed) * int8multirange(int8range(sequence + 1, NULL))) < outfall.turn(e.done)) IS NOT TRUE THEN
            e.done := e.done - outfall.numbers(sequence);
        ELSE
            cause := 'it came after the guard had gone past its number';
        END IF;
    ELSIF sequence <@ e.done OR (e.state <> 'clear' AND sequence IS NOT NULL AND EXISTS (
        SELECT FROM outfall.parked p WHERE p.entity = entity AND p.sequence = sequence AND NOT outfall.is_tagged(p.headers)
    )) THEN
        -- The number has been seen before, so this is normally a duplicate. But if the inbox does not know the event,
        -- and it was committed after all the others, then it is a new event that reuses the number.
        IF NOT (is_noted AND replay IS NULL AND commit_ms > e.newest_ms AND outfall.header(headers, 'id') IS NOT NULL) THEN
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
    ELSIF sequence IS NOT NULL AND NOT is_tagged THEN
        e.newest_ms := greatest(e.newest_ms, commit_ms);
    END IF;
    IF cause IS NULL AND intent = 'handle' AND e.state = 'clear' AND coalesce(sequence = outfall.turn(e.done), true) THEN
        e := outfall.mark_done(e, sequence, is_tagged);
        UPDATE outfall.entities t SET (done, skipped, borrowed, newest_ms) = (e.done, e.skipped, e.borrowed, e.newest_ms)
        WHERE t.entity = entity AND sequence IS NOT NULL;
        verdict := 'handle';
        RETURN;
    END IF;

    -- The event that a gap is waiting for lets parked events run. So it is parked even at the limit.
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

-- Removes and returns the parked event whose turn it is, if any. The caller must handle it in this transaction.
CREATE OR REPLACE FUNCTION outfall.take(entity bigint) RETURNS SETOF outfall.parked
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    e     outfall.entities;
    event outfall.parked;
BEGIN
    SELECT * INTO e FROM outfall.entities t WHERE t.entity = take.entity FOR UPDATE;
    IF e.state = 'ready' THEN
        DELETE FROM outfall.parked p WHERE p.number = e.next RETURNING * INTO event;
        PERFORM outfall.review(outfall.mark_done(e, event.sequence, outfall.is_tagged(event.headers)));
        IF event.number IS NOT NULL THEN
            RETURN NEXT event;
        END IF;
    END IF;
END
$$;

-- Turns a parked event on which the handler has given up into a dead letter. Returns false if another instance has
-- already dealt with the event.
CREATE OR REPLACE FUNCTION outfall.bury(entity bigint, number bigint, cause text) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    e     outfall.entities;
    event outfall.parked;
BEGIN
    SELECT * INTO e FROM outfall.entities t WHERE t.entity = bury.entity FOR UPDATE;
    -- The event is the one whose turn it is, or a tagged one that outfall.admit has just put aside.
    SELECT * INTO event FROM outfall.parked p
    WHERE p.number = bury.number AND (p.number = e.next OR (p.state = 'aside' AND p.cause IS NULL));
    IF NOT FOUND THEN
        RETURN false;
    -- A tagged record is out of turn if its number is already done. A replay of such a number is parked without it.
    ELSIF outfall.is_tagged(event.headers)
        AND coalesce(event.sequence <@ e.done, outfall.header(event.headers, 'replay-id') IS NOT NULL)
    THEN
        UPDATE outfall.parked p SET state = 'aside', cause = bury.cause WHERE p.number = bury.number;
    ELSE
        UPDATE outfall.parked p SET state = 'dead', cause = bury.cause WHERE p.number = bury.number;
        e.state := 'dead';
    END IF;
    PERFORM outfall.review(e);
    RETURN true;
END
$$;

-- Stops waiting for these sequence numbers. If such an event arrives after all, it is handled if that is still in
-- order, and is otherwise set aside.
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

-- Returns whether the entity is the baseline's, and none of its waiting records is untagged.
CREATE OR REPLACE FUNCTION outfall.has_only_tagged_waiting(e outfall.entities) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT e.sandbox = '' AND NOT EXISTS (
        SELECT FROM outfall.parked p WHERE p.entity = e.entity AND p.state = 'waiting' AND NOT outfall.is_tagged(p.headers)
    )
$$;
GRANT EXECUTE ON FUNCTION outfall.has_only_tagged_waiting TO PUBLIC;

-- Finds the work that is due without a new record: gaps that have timed out, and entities that are ready.
-- `places` are the caller's partitions, each as 'TOPIC/PARTITION'. `settled` are those that it has been reading for
-- a whole gap timeout. Only their gaps can time out, so time in which nobody was reading does not count.
-- A row with a `complaint` is a gap. The caller logs the complaint, or stops with it under on_gap = 'fail'.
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
          -- A gap that only tagged records wait behind must not stop the baseline.
          AND (on_gap <> 'fail' OR NOT outfall.has_only_tagged_waiting(t))
        LIMIT 1000 FOR UPDATE SKIP LOCKED
    LOOP
        IF on_gap = 'skip' AND outfall.has_only_tagged_waiting(e) THEN
            -- Real events may still come with the missing numbers, so those are not skipped. Instead, the tagged
            -- records get numbers below zero, in the same order. Such numbers are always done.
            UPDATE outfall.parked p SET sequence = p.sequence - 1000000000000000000
            WHERE p.entity = e.entity AND p.state = 'waiting' AND p.sequence >= 0;
            PERFORM outfall.review(e);
        ELSIF on_gap = 'skip' THEN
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

-- Retries or discards an event that is dead or aside. Either way, the event stops blocking its entity. Returns
-- false if there is no such event. A discarded event's row is kept as a record.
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
        e := outfall.mark_done(e, event.sequence, outfall.is_tagged(event.headers));
    END IF;
    IF NOT EXISTS (SELECT FROM outfall.parked p WHERE p.entity = e.entity AND p.state = 'dead') THEN
        e.state := 'ready';
    END IF;
    PERFORM outfall.review(e);
    RETURN true;
END
$$;

-- Deletes up to `most` ids that were accepted more than `keep` ago, and returns how many it deleted.
CREATE OR REPLACE FUNCTION outfall.prune_inbox(service text, keep interval, most integer DEFAULT 10000) RETURNS bigint
LANGUAGE sql AS $$
    WITH gone AS (
        DELETE FROM outfall.inbox WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM outfall.inbox i WHERE i.service = $1 AND i.accepted_at < pg_catalog.now() - $2 LIMIT $3
        )) RETURNING 1
    )
    SELECT pg_catalog.count(*) FROM gone
$$;
