-- The route map: for each service, its seals, sandboxes and claims.

-- A service is one row, so every change to it is one compare-and-set on `revision`.
CREATE TABLE IF NOT EXISTS outfall.services (
    service  text PRIMARY KEY,
    revision bigint NOT NULL,                -- a random number, new at each change
    seals    text NOT NULL,                  -- JSON: offsets by topic and partition
    book     text NOT NULL,                  -- JSON: sandboxes and claims
    due_at   bigint                          -- when a sandbox next needs attention, in Unix seconds
);
COMMENT ON TABLE outfall.services IS 'Outfall format 1';

-- The records that a released sandbox owned and had not committed.
CREATE TABLE IF NOT EXISTS outfall.abandoned (
    service text,
    sandbox text,
    count   bigint NOT NULL,
    records text NOT NULL,                   -- JSON
    PRIMARY KEY (service, sandbox)
);
COMMENT ON TABLE outfall.abandoned IS 'Outfall format 1';
