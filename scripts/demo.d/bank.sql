-- The demo's bank. A balance and its event change in one transaction.

CREATE TABLE accounts (name text PRIMARY KEY, balance int NOT NULL DEFAULT 0 CHECK (balance >= 0));

CREATE FUNCTION move(account text, amount int) RETURNS uuid LANGUAGE sql AS $$
    INSERT INTO accounts VALUES (account) ON CONFLICT DO NOTHING;
    UPDATE accounts SET balance = balance + amount WHERE name = account;
    SELECT outfall.emit('account', account, CASE WHEN amount > 0 THEN 'MoneyDeposited' ELSE 'MoneyWithdrawn' END,
                        jsonb_build_object('amount', amount));
$$;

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

-- What a consumer got from Kafka, in the order in which it got it.
CREATE TABLE received (arrival bigserial, record jsonb);
