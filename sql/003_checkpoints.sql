-- The checkpoints of connectors that have checkpoints = "postgres", and a record of each repair.

CREATE TABLE IF NOT EXISTS outfall.checkpoints (
    slot  text,
    key   text,
    value text NOT NULL,
    PRIMARY KEY (slot, key)
);
COMMENT ON TABLE outfall.checkpoints IS 'Outfall format 1';
