//! A Debezium config in a few words, and the tables and changes that it is tried on.

use serde_json::{Value, json};

use super::super::apicurio::{AS_CONFLUENT, avro};
use crate::rig::*;

/// The step that flattens the envelope, and keeps both the delete and its tombstone.
pub const UNWRAP: &str = "ExtractNewRecordState delete.tombstone.handling.mode=rewrite-with-tombstone";
/// The same with one record for a delete, so that no later step meets a tombstone.
pub const UNWRAP_ROWS: &str = "ExtractNewRecordState delete.tombstone.handling.mode=rewrite";
pub const ROUTER: &str = "EventRouter route.topic.replacement=NAME.${routedByValue}";
pub const EXPANDING_ROUTER: &str =
    "EventRouter route.topic.replacement=NAME.${routedByValue} table.expand.json.payload=true";

/// In all statements and options, `NAME` stands for the setup's own name, which its schema and its topics have.
pub const CREATE_TABLES: &str = "CREATE SCHEMA NAME;
    CREATE TABLE NAME.orders (id int PRIMARY KEY, customer text NOT NULL, amount numeric(10, 2), ratio float8, weight float4,
      count int8, is_paid bool, day date, created timestamp(3), due text, digits text, tags text[], blob bytea, notes hstore);
    ALTER TABLE NAME.orders REPLICA IDENTITY FULL;
    CREATE TABLE NAME.orders_2 (LIKE NAME.orders INCLUDING ALL); ALTER TABLE NAME.orders_2 REPLICA IDENTITY FULL;
    CREATE TABLE NAME.outbox (id int PRIMARY KEY, aggregatetype text NOT NULL, aggregateid text NOT NULL, payload jsonb);
    INSERT INTO NAME.orders (id, customer) VALUES (101, 'old'), (102, 'older');
    INSERT INTO NAME.orders_2 (id, customer) VALUES (103, 'oldest')";

/// The transactions that both programs stream.
pub const CHANGES: [&str; 6] = [
    r#"INSERT INTO NAME.orders VALUES
         (1, 'a "é"', 10.50, 1.5, 0.1, 1769871845006, true, '2026-01-31', '2026-01-31 15:04:05.006', '2026-01-31T15:04:05', '42',
          '{a,NULL}', '\x00ff', 'zebra=>1, a=>NULL, Key=>"x y", b=>2'),
         (2, '', -300.01, -1e10, 3e20, -129, false, '1969-12-31', '1969-12-31 23:59:59.999', '1969-12-31T23:59:59', '-7',
          '{}', '\x', '');
       INSERT INTO NAME.orders_2 (id, customer, amount, ratio, is_paid, day, created, tags, blob)
         SELECT id, customer, amount, ratio, is_paid, day, created, tags, blob FROM NAME.orders WHERE id = 1"#,
    r#"INSERT INTO NAME.outbox VALUES
         (1, 'order', '7', '{"id": 1, "customer": "a", "count": 1769871845006, "ratio": 1.5, "is_paid": true, "digits": "42",
            "due": "2026-01-31T15:04:05", "tags": ["a"], "address": {"city": "b", "zip": 1}}'),
         (2, 'account', '8', '{"id": 2, "customer": "", "count": 5000000000, "ratio": -0.25, "is_paid": false, "digits": "0",
            "due": "1969-12-31T23:59:59"}')"#,
    r#"SELECT pg_logical_emit_message(true, 'audit', '{"id": "9", "aggregatetype": "order", "aggregateid": "7",
         "payload": {"customer": "c", "gone": null}, "gone": null}')"#,
    "INSERT INTO NAME.orders (id, customer) VALUES (3, 'nulls')",
    "UPDATE NAME.orders SET count = 0 WHERE id = 1; UPDATE NAME.orders SET id = 4 WHERE id = 2; DELETE FROM NAME.orders WHERE id = 1",
    "INSERT INTO NAME.orders_2 (id, customer) VALUES (5, 'last'); INSERT INTO NAME.orders (id, customer) VALUES (5, 'last')",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Converter {
    JsonWithSchemas,
    Json,
    Text,
    Avro,
}

#[derive(Clone, Debug)]
pub struct Setup {
    /// Each is a class and its options, such as `Cast$Value spec=id:string predicate=tombstone negate=true`.
    pub steps: Vec<String>,
    pub converter: Converter,
    pub options: Value,
    /// SQL that runs before either program starts.
    pub migration: &'static str,
}

impl Setup {
    pub fn of(steps: &[&str]) -> Setup {
        let steps = steps.iter().map(|step| step.to_string()).collect();
        Setup { steps, converter: Converter::JsonWithSchemas, options: json!({}), migration: "" }
    }

    pub fn written_as(self, converter: Converter) -> Setup {
        Setup { converter, ..self }
    }

    pub fn with(self, options: Value) -> Setup {
        Setup { options, ..self }
    }

    pub fn with_defaults(self) -> Setup {
        Setup {
            migration: "ALTER TABLE NAME.orders ADD state text NOT NULL DEFAULT 'new', ADD level serial",
            ..self
        }
    }

    /// One config for both programs. `${env:SIDE}` gives each of them its own slot and topics.
    pub fn config(&self, rig: &Rig, name: &str) -> Value {
        let is_routed = self.steps.iter().any(|step| step.starts_with("EventRouter"));
        let predicate = |class: &str| format!("org.apache.kafka.connect.transforms.predicates.{class}");
        let converter = if self.converter == Converter::Text { STRING_CONVERTER } else { JSON_CONVERTER };
        let mut options = json!({
            "name": "NAME", "topic.prefix": "NAME", "slot.name": "${env:SIDE}_NAME", "publication.name": "NAME",
            "table.include.list": if is_routed { "NAME.outbox" } else { "NAME.orders,NAME.orders_2" },
            "snapshot.mode": "no_data", "time.precision.mode": "connect", "topic.creation.default.partitions": 1,
            "message.prefix.exclude.list": ".*", "key.converter": converter, "value.converter": converter,
            "~type": null, "~route.topic.replacement": null, "predicates": "tombstone,traced,first,outbox",
            "predicates.tombstone.type": predicate("RecordIsTombstone"),
            "predicates.traced.type": predicate("HasHeaderKey"), "predicates.traced.name": "trace",
            "predicates.first.type": predicate("TopicNameMatches"), "predicates.first.pattern": ".*[.]orders?",
            "predicates.outbox.type": predicate("TopicNameMatches"), "predicates.outbox.pattern": ".*[.]outbox",
        });
        match self.converter {
            Converter::Json => {
                options["key.converter.schemas.enable"] = json!(false);
                options["value.converter.schemas.enable"] = json!(false);
            }
            Converter::Avro => options = avro(&AS_CONFLUENT, options),
            // As text, Java prints a time in its own way, and for bytes the address of an object.
            Converter::Text => {
                options["time.precision.mode"] = json!("isostring");
                options["binary.handling.mode"] = json!("hex");
            }
            Converter::JsonWithSchemas => {}
        }
        let side = "RegexRouter regex=(.*) replacement=${env:SIDE}.$1";
        let mut aliases = Vec::new();
        for (index, step) in self.steps.iter().map(String::as_str).chain([side]).enumerate() {
            let mut words = step.split(' ');
            options[format!("transforms.t{index}.type")] = json!(full_class(words.next().unwrap()));
            for (option, value) in words.map(|word| word.split_once('=').unwrap()) {
                options[format!("transforms.t{index}.{option}")] = json!(value);
            }
            aliases.push(format!("t{index}"));
        }
        options["transforms"] = json!(aliases.join(","));
        options.as_object_mut().unwrap().extend(self.options.as_object().cloned().unwrap());
        rig.debezium_config(serde_json::from_str(&options.to_string().replace("NAME", name)).unwrap())
    }
}

fn full_class(class: &str) -> String {
    let package = match class {
        "EventRouter" => "io.debezium.transforms.outbox",
        "ExtractNewRecordState" | "ByLogicalTableRouter" => "io.debezium.transforms",
        "DecodeLogicalDecodingMessageContent" => "io.debezium.connector.postgresql.transforms",
        _ => "org.apache.kafka.connect.transforms",
    };
    format!("{package}.{class}")
}
