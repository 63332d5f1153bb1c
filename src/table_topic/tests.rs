//! Tests of the fold, on the records that the encoder writes for the table `t (id, note)`.

use outfall_core::capture::{ChangeEncoder, ChangeOrigin, TableVersion, header};
use outfall_core::checkpoint::{Checkpoint, Publication, SlotIdentity};
use outfall_core::event::{Batch, Column, ColumnType, Lsn, OldRow, Position, RowChange, TableShape, Value};

use super::*;
use crate::config::{Connector, Environment, WorkerDefaults};
use crate::kafka::{Range, Record};
use crate::pipeline::change_encoder;

struct Topic {
    connector: Connector,
    checkpoint: Checkpoint,
    encoder: ChangeEncoder,
    records: Vec<Record>,
    /// The offset from which records are recent.
    recent_from: i64,
}

fn encoder(connector: &Connector, table: &str, database: &SlotIdentity) -> ChangeEncoder {
    let column = |(name, base): (&str, &str)| {
        Column::with_type(name.into(), ColumnType { base: base.into(), ..ColumnType::default() })
    };
    let table = outfall_core::testing::table(table, 1).name;
    let shape = TableShape { oid: 1, table, columns: [("id", "int4"), ("note", "text")].map(column).into() };
    let version =
        TableVersion::of_shape(shape, &["id".into()], |column| connector.tables[0].treatment(&[], column));
    change_encoder(connector, 0, &version, database).unwrap()
}

fn connector(name: &str, keys: &str) -> Connector {
    let text = format!(
        "name = '{name}'\n[postgres]\nurl = 'postgres://a@b/c'\n[kafka]\nbrokers = 'k:1'\n\
         [[table]]\ntable = 't'\nprefix = 'shop'\n{keys}"
    );
    let path = "shop.toml".as_ref();
    let defaults = WorkerDefaults::default();
    let loaded = crate::config::parse(&text, path, &Environment::for_file(path, &defaults));
    assert_eq!(loaded.problems, []);
    loaded.connector.unwrap()
}

/// Parses `1=a` as the row `(1, 'a')`. The note `?` was not sent, and a row without a note has NULL.
fn row(text: &str) -> Vec<Value<'_>> {
    match text.split_once('=') {
        Some((id, "?")) => vec![Value::Text(id.as_bytes()), Value::Unsent],
        Some((id, note)) => vec![Value::Text(id.as_bytes()), Value::Text(note.as_bytes())],
        None => vec![Value::Text(text.as_bytes()), Value::Null],
    }
}

impl Topic {
    fn new(keys: &str) -> Topic {
        let connector = connector("shop", keys);
        let source = SlotIdentity { database: "db".into(), ..SlotIdentity::default() };
        let publication = Publication { name: String::new(), oid: 0 };
        let checkpoint = Checkpoint::first(Lsn::ZERO, source, publication, Vec::new());
        let encoder = encoder(&connector, "t", &checkpoint.source);
        Topic { connector, checkpoint, encoder, records: Vec::new(), recent_from: i64::MAX }
    }

    /// Appends the records for changes such as `c1=a u1=b d1 k1>2=a t`, where `k` changes a key. `@2` writes what follows
    /// to partition 2, and `|` makes what follows recent.
    fn play(mut self, script: &str) -> Topic {
        let mut partition = 0;
        for word in script.split_whitespace() {
            let old = |text| OldRow { values: row(text), is_whole: false };
            let change = match word.split_at(1) {
                ("c", new) => RowChange::Insert(row(new)),
                ("u", new) => RowChange::Update(None, row(new)),
                ("d", id) => RowChange::Delete(old(id)),
                ("k", rows) => {
                    rows.split_once('>').map(|(id, new)| RowChange::Update(Some(old(id)), row(new))).unwrap()
                }
                ("t", _) => RowChange::Truncate,
                ("@", number) => {
                    partition = number.parse().unwrap();
                    continue;
                }
                _ => {
                    self.recent_from = self.records.len() as i64;
                    continue;
                }
            };
            let lsn = Lsn(self.records.len() as u64 + 1);
            let position = Position { generation: 1, commit_lsn: lsn, change_lsn: lsn, index: 0 };
            let mut batch = Batch::default();
            let origin = ChangeOrigin { position, ..ChangeOrigin::default() };
            self.encoder.write_change(&change, &origin, &mut batch).unwrap();
            for event in batch.events() {
                self.records.push(Record {
                    topic: String::new(),
                    partition,
                    offset: self.records.len() as i64,
                    timestamp_ms: None,
                    key: event.key().map(<[u8]>::to_vec),
                    value: event.value().map(<[u8]>::to_vec),
                    headers: event
                        .headers()
                        .map(|(name, value)| (name.into(), value.map(Vec::from)))
                        .collect(),
                });
            }
        }
        self
    }

    /// Plays `script` as the connector `name` would for `table`.
    fn play_as(mut self, name: &str, table: &str, script: &str) -> Topic {
        let other = encoder(&connector(name, ""), table, &self.checkpoint.source);
        let own = std::mem::replace(&mut self.encoder, other);
        Topic { encoder: own, ..self.play(script) }
    }

    /// Removes this header from the records so far.
    fn without(mut self, header: &str) -> Topic {
        self.records
            .iter_mut()
            .for_each(|record| record.headers.retain(|(name, _)| name != header.as_bytes()));
        self
    }

    fn compare(&self, rows: &str) -> Outcomes {
        let section = &self.connector.tables[0];
        let table = outfall_core::testing::table("t", 1).name;
        let authorship = Authorship::new(&self.connector, section, &self.checkpoint, 1, &table);
        let before = [0, 1, 2].map(|partition| Range {
            topic: String::new(),
            partition,
            start: 0,
            end: self.recent_from,
        });
        let mut comparison =
            Comparison::of_rows(&self.connector, section, authorship, &self.encoder, &before).unwrap();
        for text in rows.split_whitespace() {
            let mut batch = Batch::default();
            self.encoder.write_snapshot_row(&row(text), &ChangeOrigin::default(), &mut batch).unwrap();
            let event = batch.last_event().unwrap();
            comparison.add_row(event.key().unwrap(), event.value()).unwrap();
        }
        // A scan may deliver a whole partition before an earlier record of another.
        for partition in [2, 1, 0] {
            for record in self.records.iter().filter(|record| record.partition == partition) {
                comparison.add_record(record).unwrap();
            }
        }
        comparison.finish()
    }

    /// Returns each difference from the table that has these `rows`, as in `1:Missing`.
    async fn differences(&self, rows: &str) -> String {
        let mut outcomes = self.compare(rows);
        let mut found = Vec::new();
        while let Some(KeyOutcome { key, difference, .. }) = outcomes.next().await.unwrap() {
            found.extend(difference.map(|difference| format!("{}:{difference:?}", id_of(&key))));
        }
        found.sort();
        found.join(" ")
    }

    /// Returns the keys that a resync may delete from the topic of an empty table, each with its partitions.
    async fn deletable(&self) -> String {
        let mut outcomes = self.compare("");
        let mut found = Vec::new();
        while let Some(outcome) = outcomes.next().await.unwrap() {
            let partitions = Vec::from_iter(outcome.places.iter().map(|place| place.partition));
            let is_deletable = outcome.is_ours() && !partitions.is_empty();
            found.extend(is_deletable.then(|| format!("{}{partitions:?}", id_of(&outcome.key))));
        }
        found.sort();
        found.join(" ")
    }
}

/// Every id has one digit, which is the last of its key.
fn id_of(key: &[u8]) -> char {
    char::from(*key.iter().rfind(|byte| byte.is_ascii_digit()).unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn every_format_folds_to_the_same_keys() {
    let layouts = [
        "",
        "tombstones = false",
        "format = 'flat'",
        "format = 'flat'\ndeletes = 'null'",
        "format = 'flat'\ndeletes = 'mark'\nadd_fields = { at = 'source.lsn' }",
        "format = 'flat'\ndeletes = 'drop'\ntombstones = true",
    ];
    for layout in layouts {
        for format in ["json", "json-with-schema", "string"] {
            let keys = format!("{layout}\nkey_format = '{format}'\npayload_format = '{format}'");
            let topic = Topic::new(&keys).play("c1=a c2=b c3=c c4=,op=d} c5 d3 u1=? u2=x k5>6=\"\\");
            let stale = if format == "string" { "" } else { "2:Stale(Some(1)) " };
            let expected = format!("{stale}3:Missing 4:Extra");
            assert_eq!(topic.differences("1=a 2=b 3=c 6=\"\\").await, expected, "{keys}");
            assert_eq!(topic.deletable().await, "1[0] 2[0] 4[0] 6[0]", "{keys}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_fold_follows_placeholders_truncates_partitions_and_recent_records() {
    let cases = [
        ("c1=a u1=? u1=?", "1=b", "1:Stale(Some(1))"),
        ("u1=?", "1=a", "1:UnknownValue"),
        ("c1=a k1>2=?", "2=a", "2:Stale(Some(1))"),
        ("c1=a d1 u1=?", "1=a", "1:Stale(Some(1))"),
        ("c1=a", "1=a 1=b", "1:Repeated"),
        ("c1=a @1 c2=a @2 t @1 c3=a", "2=a", "2:Missing 3:Extra"),
        ("c1=a @1 u1=b", "1=b", ""),
        ("@1 c1=a @0 u1=b", "1=a", "1:Stale(Some(1))"),
        ("c1=a @1 u1=?", "1=a", ""),
        ("c1=a c2=a c3=a | u1=b u1=c u2=b d3 c4=a", "1=b 2=a 3=a", ""),
        ("c1=a u1=b | u1=c", "1=a", "1:Stale(Some(1))"),
        ("c1=a | u1=b", "", "1:Extra"),
        ("c1=a c2=a | @1 t", "1=a", ""),
    ];
    for keys in ["", "position = false"] {
        for (script, rows, expected) in cases {
            assert_eq!(Topic::new(keys).play(script).differences(rows).await, expected, "{script} {keys}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_absent_field_is_null_and_a_field_that_the_table_lost_is_ignored() {
    let mut topic = Topic::new("format = 'flat'").play("c1 c2 c3");
    topic.records[0].value = Some(br#"{"id":1,"gone":5}"#.into());
    topic.records[1].value = Some(br#"{"id":2}"#.into());
    topic.records[2].value = Some(b"\xff".into());
    assert_eq!(topic.differences("1 2=a 3").await, "2:Stale(Some(1)) 3:Stale(None)");
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_key_that_this_connector_provably_published_may_be_deleted() {
    let old = |keys, script| Topic::new(keys).play(script).without(header::WRITER);
    let mut backwards = old("", "c1 c2");
    backwards.records.swap(0, 1);
    let cases = [
        (Topic::new("").play("c1 c2").play_as("shard", "t", "u2 c3"), "1[0]"),
        (Topic::new("").play("c1").play_as("shop", "other", "c2 t"), "1[0]"),
        (Topic::new("").play("c1 @1 d1"), "1[0]"),
        (Topic::new("position = false").play("c1"), ""),
        (old("", "c1").play("c2"), "1[0] 2[0]"),
        (old("", "c1").play_as("shard", "t", "@1 c2"), ""),
        (old("", "c1").without(header::POSITION).play("c2"), "2[0]"),
        (old("format = 'flat'", "c1").play("c2"), "2[0]"),
        (Topic::new("").play_as("shop", "other", "c1").without(header::WRITER), ""),
        (backwards, ""),
    ];
    for (number, (topic, expected)) in cases.into_iter().enumerate() {
        assert_eq!(topic.deletable().await, expected, "case {number}");
    }
}
