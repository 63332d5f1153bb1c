-- Replays the received records as a consumer would. Fails if an event of the outbox is missing, repeated or out of
-- order, or if an account is ever overdrawn.

CREATE TEMPORARY VIEW played AS
SELECT (record #>> '{headers,id}')::uuid AS id,
       (record #>> '{headers,sequence}')::bigint <> row_number() OVER account AS is_out_of_order,
       sum(((record ->> 'value')::jsonb ->> 'amount')::int) OVER account AS balance
FROM received WINDOW account AS (PARTITION BY record ->> 'key' ORDER BY arrival);

CREATE TEMPORARY TABLE verdict AS
SELECT (SELECT count(*) FROM outfall.outbox) AS committed,
       count(*) AS received,
       (SELECT count(*) FROM outfall.outbox WHERE id NOT IN (SELECT id FROM played)) AS missing,
       count(*) - count(DISTINCT id) AS repeated,
       count(*) FILTER (WHERE is_out_of_order) AS out_of_order,
       count(*) FILTER (WHERE balance < 0) AS overdrawn
FROM played;

TABLE verdict;

DO $$
BEGIN
    ASSERT (SELECT committed > 0 AND committed = received AND missing + repeated + out_of_order + overdrawn = 0 FROM verdict),
        'the topic does not match the outbox';
END
$$;
