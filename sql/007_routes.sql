-- The route map, which records for each service which sandbox owns which records.

-- A service is one row, so every change to it is a single compare-and-set on `revision`.
CREATE TABLE IF NOT EXISTS outfall.services (
    service  text PRIMARY KEY,
    revision bigint NOT NULL,                -- a random number, new at each change
    seals    text NOT NULL,                  -- JSON: for each partition, the offset below which owners are final
    book     text NOT NULL,                  -- JSON: sandboxes and claims
    due_at   bigint                          -- when a sandbox next needs attention, in Unix seconds
);
COMMENT ON TABLE outfall.services IS 'Outfall format 1';

-- The records that a sandbox owned, and had not yet committed, when it was released.
CREATE TABLE IF NOT EXISTS outfall.abandoned (
    service text,
    sandbox text,
    count   bigint NOT NULL,
    records text NOT NULL,                   -- JSON
    PRIMARY KEY (service, sandbox)
);
COMMENT ON TABLE outfall.abandoned IS 'Outfall format 1';
