//! `outfall init` writes a working connector file for the outbox of each framework that it knows.
//!
//! The frameworks themselves do not run here. Each test has a table with the framework's columns, and writes, updates and
//! deletes rows as the framework does.

mod members;

use serde_json::{Value, json};

use crate::rig::*;

/// A connector whose file comes from `outfall init`.
struct Initialised {
    rig: Rig,
    file: String,
}

impl Initialised {
    /// Runs `schema`, in which `NAME` stands for the rig's name, and then `outfall init`. It must find only `table`.
    fn new(schema: &str, table: &str) -> Initialised {
        let rig = Rig::new();
        rig.pg.execute(&format!("DROP TABLE outbox; {}", schema.replace("NAME", &rig.name)));
        let arguments = ["init", &rig.pg.url(), "--brokers", &rig.kafka.brokers(), "--name", &rig.name];
        let file = Bridge::spawn(rig.outfall().args(arguments)).finish().succeeds().stdout;
        let tables = Vec::from_iter(file.lines().filter(|line| line.starts_with("table = ")));
        assert!(tables.len() == 1 && tables[0].contains(&table.replace("NAME", &rig.name)), "{file}");
        let file =
            file.replace("# create_topics", "create_topics").replace("# backfill = true", "backfill = true");
        // The broker is shared, and `outfall verify` reads every topic with the file's prefix.
        let file = file.replace("outbox.event.", &rig.topic(""));
        Initialised { rig, file }
    }

    fn execute(&self, sql: &str) {
        self.rig.pg.execute(&sql.replace("NAME", &self.rig.name));
    }

    fn command(&self, command: &str, flags: &[&str]) -> Finished {
        let path = self.rig.write_file("initialised.toml", &self.file);
        Bridge::spawn(self.rig.outfall().args([command, &path]).args(flags)).finish()
    }

    fn run(&self) -> Finished {
        self.command("run", &["--until-caught-up", "--listen", "off"])
    }

    /// Catches up, and returns the records for the destination `NAME` in the order of their positions.
    fn records(&self) -> Vec<Record> {
        self.run().succeeds();
        let mut records = self.rig.kafka.records(&self.rig.topic(&self.rig.name));
        records.sort_by_key(|record| record.header("position"));
        records
    }

    /// Takes up one of the file's own suggestions, which replaces the line that starts with `start`.
    fn follow_suggestion(&mut self, start: &str, suggestion: &str) {
        assert!(self.file.contains(&format!(": {suggestion}\n")), "{}", self.file);
        let line = self.file.lines().find(|line| line.starts_with(start)).unwrap();
        self.file = self.file.replace(&format!("\n{line}\n"), &format!("\n{suggestion}\n"));
    }
}

fn keys(records: &[Record]) -> Vec<Option<&str>> {
    records.iter().map(|record| record.key.as_deref().map(|key| str::from_utf8(key).unwrap())).collect()
}

fn texts(records: &[Record]) -> Vec<&str> {
    records.iter().map(Record::text).collect()
}

/// The values of a header, with `-` for a record that lacks it.
fn headers(records: &[Record], name: &str) -> Vec<String> {
    records.iter().map(|record| record.header(name).unwrap_or("-".into())).collect()
}

#[test]
fn eventuate_messages_keep_their_key_and_the_envelope_that_its_consumers_read() {
    for column_type in ["text", "json"] {
        let outbox = Initialised::new(
            &format!(
                r#"CREATE SCHEMA eventuate;
                   CREATE TABLE eventuate.message (id varchar(255) PRIMARY KEY, destination text NOT NULL,
                     headers {column_type} NOT NULL, payload {column_type} NOT NULL, published smallint DEFAULT 0,
                     message_partition smallint, creation_time bigint);
                   CREATE TABLE eventuate.received_messages (consumer_id text, message_id text, published smallint);
                   CREATE TABLE flights (id int, destination text, payload text);
                   INSERT INTO eventuate.message VALUES
                     ('01-a', 'NAME', '{{"PARTITION_ID":"7","event-type":"shop.Paid","ID":"01-a"}}', '{{"total":"1.10"}}')"#
            ),
            "eventuate.message",
        );
        outbox.run().succeeds();
        // A command has no PARTITION_ID. A CDC service that polls marks each row as published.
        outbox.execute(
            r#"INSERT INTO eventuate.message VALUES ('02-a', 'NAME', '{"ID":"02-a"}', '{}'),
                 ('03-a', 'NAME', '{"ID":"03-a","PARTITION_ID":"7"}', '{}');
               UPDATE eventuate.message SET published = 1"#,
        );
        let records = outbox.records();
        assert_eq!(keys(&records), [Some("7"), None, Some("7")]);
        assert_eq!(records[0].partition, java_partition(b"7", 6));
        assert_eq!(headers(&records, "id"), ["01-a", "02-a", "03-a"]);
        assert_eq!(headers(&records, "type"), ["shop.Paid", "-", "-"]);
        let expected = json!({
            "payload": r#"{"total":"1.10"}"#,
            "headers": { "PARTITION_ID": "7", "event-type": "shop.Paid", "ID": "01-a" },
        });
        assert_eq!(serde_json::from_str::<Value>(records[0].text()).unwrap(), expected);
        outbox.command("verify", &[]).succeeds().says(&["verified: 3"]);
    }
}

#[test]
fn eventuate_with_ids_from_the_database_uses_them_and_says_what_its_consumers_lack() {
    let outbox = Initialised::new(
        r#"CREATE TABLE message1 (id varchar(1000), dbid bigserial PRIMARY KEY, destination text, headers text,
             payload text, published smallint DEFAULT 0, creation_time bigint);
           INSERT INTO message1 (id, destination, headers, payload) VALUES ('', 'NAME', '{}', 'a'), ('', 'NAME', '{}', 'b')"#,
        "public.message1",
    );
    assert!(outbox.file.contains("adds the header ID"));
    assert_eq!(headers(&outbox.records(), "id"), ["1", "2"]);
}

#[test]
fn masstransit_messages_are_published_although_it_deletes_them_and_a_delayed_one_is_not() {
    let pascal_case = r#"
        CREATE TABLE "OutboxState" ("OutboxId" uuid PRIMARY KEY, "LockId" uuid, "LastSequenceNumber" bigint);
        CREATE TABLE "OutboxMessage" ("SequenceNumber" bigint GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY,
          "MessageId" uuid NOT NULL, "CorrelationId" uuid, "DestinationAddress" varchar(256), "Body" text NOT NULL,
          "EnqueueTime" timestamptz, "Headers" text DEFAULT '{"tenant":"acme"}', "Properties" text,
          "SentTime" timestamptz NOT NULL DEFAULT now(), "InboxMessageId" uuid, "InboxConsumerId" uuid, "OutboxId" uuid,
          "ContentType" varchar(256) NOT NULL DEFAULT 'application/vnd.masstransit+json',
          "MessageType" text NOT NULL DEFAULT 'urn:message:Shop:Paid');
        CREATE VIEW messages AS SELECT * FROM "OutboxMessage""#;
    // This one has another name, a naming convention, and the columns from before `MessageType` was added.
    let snake_case = r#"
        CREATE TABLE bus (sequence_number bigserial PRIMARY KEY, message_id uuid, correlation_id uuid,
          destination_address text, body text, enqueue_time timestamptz, headers text DEFAULT '{"tenant":"acme"}',
          inbox_consumer_id uuid, content_type text DEFAULT 'application/vnd.masstransit+json');
        CREATE VIEW messages AS SELECT * FROM bus"#;
    let order = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    for (schema, table, event_type, delay) in [
        (pascal_case, "OutboxMessage", "urn:message:Shop:Paid", "EnqueueTime"),
        (snake_case, "public.bus", "-", "enqueue_time"),
    ] {
        let mut outbox = Initialised::new(schema, table);
        outbox.run().succeeds();
        outbox.execute(&format!(
            r#"INSERT INTO messages VALUES
                 (1, gen_random_uuid(), '{order}', 'rabbitmq://mq/Shop.Contracts:NAME', '{{"message":1}}', NULL),
                 (2, gen_random_uuid(), NULL, 'rabbitmq://mq:5672/host/NAME?bind=true&x=a:b/c', '{{"message":2}}', NULL);
               DELETE FROM messages"#
        ));
        let records = outbox.records();
        assert_eq!(keys(&records), [Some(order), None]);
        assert_eq!(texts(&records), [r#"{"message":1}"#, r#"{"message":2}"#]);
        assert_eq!(headers(&records, "sequence"), ["-", "-"]);
        assert_eq!(headers(&records, "type"), [event_type; 2]);
        assert_eq!(headers(&records, "tenant"), ["acme"; 2]);
        assert_eq!(headers(&records, "Content-Type"), ["application/vnd.masstransit+json"; 2]);

        outbox.execute(
            "INSERT INTO messages VALUES (3, gen_random_uuid(), NULL, 'queue:NAME', '3', now() + '1 day'),
               (4, gen_random_uuid(), NULL, 'queue:NAME', '4', NULL)",
        );
        outbox.run().exits(1).says(&["bad-event", delay, "reject_if_set"]);
        outbox.follow_suggestion("reject_if_set", &format!("where = \"{delay} IS NULL\""));
        assert_eq!(texts(&outbox.records()[2..]), ["4"]);
    }
}

#[test]
fn cap_messages_become_the_value_and_headers_that_cap_sends() {
    let mut outbox = Initialised::new(
        r#"CREATE SCHEMA cap;
           CREATE TABLE cap.published ("Id" bigint PRIMARY KEY, "Version" varchar(20) NOT NULL DEFAULT 'v1',
             "Name" varchar(200) NOT NULL DEFAULT 'NAME', "Content" text, "Retries" int NOT NULL DEFAULT 0,
             "Added" timestamp NOT NULL DEFAULT now(), "ExpiresAt" timestamp,
             "StatusName" varchar(50) NOT NULL DEFAULT 'Scheduled');
           CREATE TABLE cap.received (LIKE cap.published, "Group" varchar(200))"#,
        "cap.published",
    );
    outbox.run().succeeds();
    outbox.execute(
        r#"INSERT INTO cap.published ("Id", "Content") VALUES
             (1, '{"Headers":{"cap-callback-name":null,"cap-msg-id":"1","cap-msg-type":"Paid","cap-kafka-key":"a\u002Bb"},"Value":{"Total":1.10}}'),
             (2, '{"Headers":{"cap-msg-id":"2","cap-msg-type":"String"},"Value":"plain"}');
           UPDATE cap.published SET "StatusName" = 'Succeeded', "ExpiresAt" = now(), "Content" = "Content""#,
    );
    let records = outbox.records();
    assert_eq!(keys(&records), [Some("a+b"), None]);
    assert_eq!(texts(&records), [r#"{"Total":1.10}"#, r#""plain""#]);
    assert_eq!(headers(&records, "cap-msg-id"), ["1", "2"]);
    assert_eq!(headers(&records, "type"), ["Paid", "String"]);
    assert_eq!(headers(&records, "sequence"), ["-", "-"]);
    outbox.command("verify", &[]).succeeds().says(&["verified: 2"]);

    outbox.execute(
        r#"DELETE FROM cap.published;
           INSERT INTO cap.published ("Id", "Content") VALUES (3, '{"Headers":{"cap-delaytime":"01:00:00"},"Value":3}')"#,
    );
    outbox.run().exits(1).says(&["bad-event", "cap-delaytime"]);
    outbox.file = outbox.file.replace("\nreject_if_set", "\n# reject_if_set");
    assert_eq!(texts(&outbox.records()[2..]), ["3"]);
}

#[test]
fn a_modulith_event_is_published_once_however_many_listeners_it_has() {
    let mut outbox = Initialised::new(
        r#"CREATE TABLE event_publication (id uuid PRIMARY KEY, listener_id text NOT NULL, event_type text NOT NULL,
             serialized_event text NOT NULL, publication_date timestamptz NOT NULL, completion_date timestamptz);
           CREATE TABLE event_publication_archive (LIKE event_publication);
           CREATE PROCEDURE publish(event text, listener text) LANGUAGE sql AS $$
             INSERT INTO event_publication SELECT gen_random_uuid(), unnest(ARRAY['shop.Mailer.on(shop.Paid)', listener]),
               'shop.Events$NAME', event, clock_timestamp() $$;
           CALL publish('{"orderId":1}',
             'org.springframework.modulith.events.support.DelegatingEventExternalizer.externalize(java.lang.Object)')"#,
        "public.event_publication",
    );
    outbox.run().succeeds();
    outbox.execute(
        r#"CALL publish('{"orderId":2}',
             'org.springframework.modulith.events.support.EventExternalizerModuleListener.externalize(java.lang.Object)');
           CALL publish('{"internal":true}', 'shop.Stock.on(shop.Paid)');
           UPDATE event_publication SET completion_date = now();
           INSERT INTO event_publication_archive SELECT * FROM event_publication"#,
    );
    let records = outbox.records();
    assert_eq!(texts(&records), [r#"{"orderId":1}"#, r#"{"orderId":2}"#]);
    assert_eq!(keys(&records), [None, None]);
    assert_eq!(headers(&records, "type")[0], format!("shop.Events${}", outbox.rig.name));
    outbox.command("verify", &[]).succeeds().says(&["verified: 2"]);

    outbox.follow_suggestion("key = ", r#"key = "serialized_event->>orderId""#);
    outbox.execute(r#"CALL publish('{"orderId":3}', 'outfall'); DELETE FROM event_publication"#);
    assert_eq!(keys(&outbox.records()), [None, None, Some("3")]);
}

#[test]
fn watermill_messages_keep_their_uuid_and_metadata() {
    let outbox = Initialised::new(
        r#"CREATE TABLE watermill_NAME ("offset" bigserial, uuid varchar(36) NOT NULL, created_at timestamp DEFAULT now(),
             payload json, metadata json, transaction_id xid8 NOT NULL DEFAULT pg_current_xact_id(),
             PRIMARY KEY (transaction_id, "offset"));
           CREATE TABLE watermill_offsets_NAME (consumer_group text PRIMARY KEY, offset_acked bigint);
           INSERT INTO watermill_NAME (uuid, payload, metadata) VALUES ('u1', '{"n": 1}', '{"name":"Paid"}')"#,
        "public.watermill_NAME",
    );
    outbox.run().succeeds();
    outbox.execute("INSERT INTO watermill_NAME (uuid, payload, metadata) VALUES ('u2', '2', 'null')");
    let records = outbox.records();
    assert_eq!(texts(&records), [r#"{"n": 1}"#, "2"]);
    assert_eq!(headers(&records, "_watermill_message_uuid"), ["u1", "u2"]);
    assert_eq!(headers(&records, "name"), ["Paid", "-"]);
    outbox.command("verify", &[]).succeeds().says(&["verified: 2"]);

    outbox.execute(
        r#"INSERT INTO watermill_NAME (uuid, metadata) VALUES ('u3', '{"_watermill_delayed_until":"2040-01-01T00:00:00Z"}')"#,
    );
    outbox.run().exits(1).says(&["bad-event", "_watermill_delayed_until"]);
}

#[test]
fn a_watermill_forwarders_messages_are_taken_out_of_their_envelopes() {
    // The first table is known by its name, and the second by its row.
    for (table, payload_type, old_rows) in [("watermill_forwarder_topic", "json", 0), ("events", "bytea", 1)]
    {
        let insert = |count: usize| {
            format!(
                r#"INSERT INTO {table} (uuid, payload) SELECT gen_random_uuid(),
                     '{{"destination_topic":"NAME","uuid":"inner","payload":"AP9oaQ==","metadata":{{"name":"Paid"}}}}'
                   FROM generate_series(1, {count})"#
            )
        };
        let schema = format!(
            r#"CREATE TABLE {table} ("offset" serial PRIMARY KEY, uuid varchar(36) NOT NULL, payload {payload_type},
                 metadata json DEFAULT '{{}}', acked bool DEFAULT false); {}"#,
            insert(old_rows)
        );
        let outbox = Initialised::new(&schema, table);
        outbox.run().succeeds();
        outbox.execute(&format!("{}; UPDATE {table} SET acked = true", insert(2 - old_rows)));
        let records = outbox.records();
        assert_eq!(records[0].value.as_deref(), Some(&b"\x00\xffhi"[..]));
        assert_eq!(headers(&records, "_watermill_message_uuid"), ["inner"; 2]);
        assert_eq!(headers(&records, "name"), ["Paid"; 2]);
        outbox.command("verify", &[]).succeeds().says(&["verified: 2"]);
    }
}
