-- Events that could not be published, rows that wait to be replayed, and what goes with them.

CREATE TABLE IF NOT EXISTS outfall.dead_letters (
    slot         text,
    position     text COLLATE "C",
    table_name   text NOT NULL,
    table_oid    oid NOT NULL,
    source       text NOT NULL,              -- JSON: the table and its columns as they were
    id           bytea,
    topic        text,                       -- NULL: it has no legal one
    key          bytea,
    cells        bytea[],                    -- the whole row as Postgres printed it; emptied once published
    bytes        bigint NOT NULL,
    timestamp_ms bigint NOT NULL,
    cause        text,                       -- NULL: it is sound, and held behind an earlier event
    requested    boolean NOT NULL DEFAULT false,
    original     bytea[],                    -- the row before it was corrected
    published_as text COLLATE "C",           -- the position that it went out at
    settled_at   timestamptz,                -- when that was seen to be committed
    discarded_at timestamptz,
    PRIMARY KEY (slot, position)
);
CREATE INDEX IF NOT EXISTS dead_letters_unsettled ON outfall.dead_letters (slot, published_as)
    WHERE published_as IS NOT NULL AND cells IS NOT NULL;
COMMENT ON TABLE outfall.dead_letters IS 'Outfall format 1';

-- The same shape, since the same code publishes both. Here `position` only orders the rows.
CREATE TABLE IF NOT EXISTS outfall.replays (
    LIKE outfall.dead_letters INCLUDING DEFAULTS INCLUDING INDEXES,
    replay    text NOT NULL,                 -- JSON: its id, and any other topic or routing key
    after_lsn pg_lsn NOT NULL                -- a signal that commits below this is too early for it
);
COMMENT ON TABLE outfall.replays IS 'Outfall format 1';

-- Positions that become dead letters when the stream brings them again. A row whose cause starts
-- with 'read again' is instead a repair's note that a dead letter's event gets a new position.
CREATE TABLE IF NOT EXISTS outfall.refusals (
    slot     text,
    position text COLLATE "C",
    cause    text NOT NULL,
    PRIMARY KEY (slot, position)
);
COMMENT ON TABLE outfall.refusals IS 'Outfall format 1';

-- The one run that may write the tables above. The checkpoint has a copy of `writes`, so a lower
-- figure here shows that dead letters were lost.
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
