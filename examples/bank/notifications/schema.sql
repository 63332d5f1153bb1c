CREATE TABLE notifications (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    account text NOT NULL,
    message text NOT NULL,
    -- The version of the service that wrote the message.
    version text NOT NULL
);
