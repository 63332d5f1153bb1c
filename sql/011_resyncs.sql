-- The requests of `outfall resync`. A connector runs each condition as SQL, so only operators may write to this table.

CREATE TABLE IF NOT EXISTS outfall.resyncs (
    slot         text,
    -- The transaction that made the request, and that sent its signal.
    id           xid8 DEFAULT pg_catalog.pg_current_xact_id(),
    requested_at timestamptz NOT NULL DEFAULT pg_catalog.now(),
    table_oid    oid NOT NULL,
    action       text NOT NULL,
    condition    text,
    -- Who made the request, and why. NULL for a request from the signal table.
    audit        text,
    -- NULL until the resync has ended.
    outcome      jsonb,
    PRIMARY KEY (slot, id)
);
COMMENT ON TABLE outfall.resyncs IS 'Outfall format 1';
