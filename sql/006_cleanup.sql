-- What clean-up knows about when an outbox's rows were published.

-- By `published_at`, every row from a transaction below `horizon` had been published.
CREATE TABLE IF NOT EXISTS outfall.horizons (
    slot         text,
    table_oid    oid,
    generation   int,
    horizon      bigint,
    published_at timestamptz NOT NULL,
    PRIMARY KEY (slot, table_oid, generation, horizon)
);
COMMENT ON TABLE outfall.horizons IS 'Outfall format 1';

-- The ids of rows that may never have been published: those from transactions below `floor`.
-- The row without an id says that the list for that floor is complete. Floor 0 has the rows that a migration
-- has put in doubt, and floor -1 has marks of the partitions and the id column that clean-up has seen.
CREATE TABLE IF NOT EXISTS outfall.spared (
    number    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    slot      text NOT NULL,
    table_oid oid NOT NULL,
    floor     bigint NOT NULL,
    id        text
);
CREATE INDEX IF NOT EXISTS spared_by_id ON outfall.spared (slot, table_oid, floor, id);
COMMENT ON TABLE outfall.spared IS 'Outfall format 1';
