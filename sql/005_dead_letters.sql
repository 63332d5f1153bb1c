-- Events that could not be published, rows that are waiting to be replayed, and the records that go with them.

CREATE TABLE IF NOT EXISTS outfall.dead_letters (
    slot         text,
    position     text COLLATE "C",
    table_name   text NOT NULL,
    table_oid    oid NOT NULL,
    source       text NOT NULL,              -- JSON: the table and its columns when the event was written
    id           bytea,
    topic        text,                       -- NULL if the event has no valid topic
    key          bytea,
    cells        bytea[],                    -- the whole row as Postgres printed it; emptied once published
    bytes        bigint NOT NULL,
    timestamp_ms bigint NOT NULL,
    cause        text,                       -- NULL if the event is valid, and only held behind an earlier one
    requested    boolean NOT NULL DEFAULT false,
    original     bytea[],                    -- the row before it was corrected
    published_as text COLLATE "C",           -- the position at which the event was published
    settled_at   timestamptz,                -- when Outfall saw that Kafka had committed the event
    discarded_at timestamptz,
    PRIMARY KEY (slot, position)
);
CREATE INDEX IF NOT EXISTS dead_letters_unsettled ON outfall.dead_letters (slot, published_as)
    WHERE published_as IS NOT NULL AND cells IS NOT NULL;
COMMENT ON TABLE outfall.dead_letters IS 'Outfall format 1';

-- Rows that are waiting to be replayed. They have the columns of dead letters, because the same code publishes
-- both. Here `position` only orders the rows.
CREATE TABLE IF NOT EXISTS outfall.replays (
    LIKE outfall.dead_letters INCLUDING DEFAULTS INCLUDING INDEXES,
    replay    text NOT NULL,                 -- JSON: the replay's id, and any topic or routing key that it sets
    after_lsn pg_lsn NOT NULL                -- only a signal that commits at or after this LSN publishes the row
);
COMMENT ON TABLE outfall.replays IS 'Outfall format 1';

-- The positions of events that become dead letters when they are next read from the WAL. A row whose cause starts
-- with 'read again' is different: a repair wrote it, to say that a dead letter's event will get a new position.
CREATE TABLE IF NOT EXISTS outfall.refusals (
    slot     text,
    position text COLLATE "C",
    cause    text NOT NULL,
    PRIMARY KEY (slot, position)
);
COMMENT ON TABLE outfall.refusals IS 'Outfall format 1';

-- For each slot, the only run that may write to the tables above. The checkpoint has a copy of `writes`, so a
-- lower value here shows that dead letters were lost, for example in a failover.
CREATE TABLE IF NOT EXISTS outfall.runs (
    slot   text PRIMARY KEY,
    run    bigint NOT NULL,
    writes bigint NOT NULL
);
COMMENT ON TABLE outfall.runs IS 'Outfall format 1';

-- A record of each retry, discard and replay.
CREATE TABLE IF NOT EXISTS outfall.audit (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    slot   text NOT NULL,
    record text NOT NULL
);
COMMENT ON TABLE outfall.audit IS 'Outfall format 1';
