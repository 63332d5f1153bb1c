-- The tables in which clean-up records which outbox rows were published, and when.

-- Each row says: by `published_at`, every row from a transaction with an id below `horizon` had been published.
CREATE TABLE IF NOT EXISTS outfall.horizons (
    slot         text,
    table_oid    oid,
    generation   int,
    horizon      bigint,
    published_at timestamptz NOT NULL,
    PRIMARY KEY (slot, table_oid, generation, horizon)
);
COMMENT ON TABLE outfall.horizons IS 'Outfall format 1';

-- The ids of outbox rows that clean-up must keep, because they may never have been published. These are the rows
-- from transactions with an id below `floor`. A row without an id says that the list for its floor is complete.
-- Two floors are special:
--    0  lists the rows that may not have been published because of a migration
--   -1  records the partitions and the id column that clean-up has seen
CREATE TABLE IF NOT EXISTS outfall.spared (
    number    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    slot      text NOT NULL,
    table_oid oid NOT NULL,
    floor     bigint NOT NULL,
    id        text
);
CREATE INDEX IF NOT EXISTS spared_by_id ON outfall.spared (slot, table_oid, floor, id);
COMMENT ON TABLE outfall.spared IS 'Outfall format 1';
