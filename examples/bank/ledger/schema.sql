CREATE TABLE balances (
    account text PRIMARY KEY,
    cents   bigint NOT NULL
);
