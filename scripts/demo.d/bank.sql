-- The demo's bank. Each change of a balance commits in the same transaction as its event.

CREATE TABLE accounts (name text PRIMARY KEY, balance int NOT NULL DEFAULT 0 CHECK (balance >= 0));

-- Deposits a positive amount or withdraws a negative one, and returns the id of the event.
CREATE FUNCTION move(account text, amount int) RETURNS uuid LANGUAGE sql AS $$
    INSERT INTO accounts VALUES (account) ON CONFLICT DO NOTHING;
    UPDATE accounts SET balance = balance + amount WHERE name = account;
    SELECT outfall.emit('account', account, CASE WHEN amount > 0 THEN 'MoneyDeposited' ELSE 'MoneyWithdrawn' END,
                        jsonb_build_object('amount', amount));
$$;

-- Simulates a teller. Each customer makes a deposit and two withdrawals, each in its own transaction.
CREATE PROCEDURE serve(teller text, customers int) LANGUAGE plpgsql AS $$
DECLARE
    amount int;
BEGIN
    FOR customer IN 1..customers LOOP
        FOREACH amount IN ARRAY '{1500, -900, -300}'::int[] LOOP
            PERFORM move(teller || customer, amount), pg_sleep(0.005);
            COMMIT;
        END LOOP;
    END LOOP;
END
$$;

-- The records that a consumer has read from Kafka, in order of arrival.
CREATE TABLE received (arrival bigserial, record jsonb);
