-- Copies of the rows that a backfill has yet to publish. Outfall deletes them once they are published.

CREATE TABLE IF NOT EXISTS outfall.backfill (
    slot     text,
    snapshot pg_lsn,
    number   bigint,
    bytes    bigint NOT NULL,
    cells    text[] NOT NULL,
    PRIMARY KEY (slot, snapshot, number)
);
COMMENT ON TABLE outfall.backfill IS 'Outfall format 1';
