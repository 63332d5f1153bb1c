//! Parses version 1 of pgoutput, Postgres's logical replication format. A parsed message borrows from the
//! input.

use crate::checkpoint::Transaction;
use crate::event::{Lsn, OldRow, RowChange, TableName, Value};

/// The start of the year 2000, from which Postgres counts time, in microseconds since 1970.
pub const EPOCH_2000_US: i64 = 946_684_800_000_000;

/// The tag that takes the place of a value which Outfall has left out of a large change. Postgres never sends it.
pub const OMITTED_VALUE: u8 = b'x';

/// The server sent something that is not pgoutput. The text completes the phrase "the server sent ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

const TOO_SHORT: Malformed = Malformed("a message that ends too soon");

/// One pgoutput message.
#[derive(Debug, PartialEq, Eq)]
pub enum Change<'a> {
    Begin(Transaction),
    Commit {
        end_lsn: Lsn,
        commit_time_us: i64,
    },
    /// Describes a table. Postgres sends this before the table's first row, and again after the table is
    /// altered.
    Relation(Relation),
    /// Describes a type that is not built in. Postgres sends this before a relation that uses the type.
    Type {
        oid: u32,
        /// The type's name without its schema. For a domain, this is the name of the type below it.
        name: String,
    },
    Row {
        table_oid: u32,
        change: RowChange<'a>,
    },
    Truncate {
        table_oids: Vec<u32>,
    },
    /// A WAL message, written by `pg_logical_emit_message`.
    Message {
        prefix: &'a [u8],
        content: &'a [u8],
        is_transactional: bool,
    },
    /// A pgoutput message that Outfall has no use for.
    Ignored,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relation {
    pub oid: u32,
    pub name: TableName,
    pub columns: Vec<RelationColumn>,
    /// The table has `REPLICA IDENTITY FULL`.
    pub has_full_identity: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelationColumn {
    pub name: String,
    pub type_oid: u32,
    /// The column's `atttypmod`.
    pub modifier: i32,
    /// The column is part of the replica identity.
    pub is_in_identity: bool,
}

/// Parses one message.
///
/// `is_truncated` means that the message was too large to keep. A row may then have [`OMITTED_VALUE`] in the place
/// of some values. Of any other message, `bytes` is only the beginning.
pub fn read(bytes: &[u8], is_truncated: bool) -> Result<Change<'_>, Malformed> {
    let mut input = FieldReader(bytes);
    Ok(match input.byte()? {
        b'B' => Change::Begin(Transaction {
            commit_lsn: input.lsn()?,
            commit_time_us: input.time()?,
            xid: input.u32()?,
        }),
        b'C' => {
            let _flags = input.byte()?;
            let _commit_lsn = input.lsn()?;
            Change::Commit { end_lsn: input.lsn()?, commit_time_us: input.time()? }
        }
        b'R' => Change::Relation(input.relation()?),
        b'Y' => {
            let oid = input.u32()?;
            let _schema = input.name()?;
            Change::Type { oid, name: input.name()? }
        }
        kind @ (b'I' | b'U' | b'D') => {
            Change::Row { table_oid: input.u32()?, change: input.row_change(kind, is_truncated)? }
        }
        b'T' => {
            let count = input.u32()?;
            let _options = input.byte()?;
            Change::Truncate { table_oids: (0..count).map(|_| input.u32()).collect::<Result<_, _>>()? }
        }
        b'M' => input.wal_message(is_truncated)?,
        // A replication origin, or the abort of a streamed transaction. Postgres 18 can send such an abort even
        // though Outfall does not ask for streaming.
        b'O' | b'A' => Change::Ignored,
        _ => return Err(Malformed("an unknown kind of pgoutput message")),
    })
}

/// The unread part of a replication message. Each method consumes one field from the front.
pub struct FieldReader<'a>(pub &'a [u8]);

impl<'a> FieldReader<'a> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (head, rest) = self.0.split_first_chunk().ok_or(TOO_SHORT)?;
        self.0 = rest;
        Ok(*head)
    }

    pub fn byte(&mut self) -> Result<u8, Malformed> {
        self.take().map(u8::from_be_bytes)
    }

    fn u32(&mut self) -> Result<u32, Malformed> {
        self.take().map(u32::from_be_bytes)
    }

    pub fn lsn(&mut self) -> Result<Lsn, Malformed> {
        self.take().map(u64::from_be_bytes).map(Lsn)
    }

    /// Reads a Postgres timestamp, and returns it as microseconds since 1970.
    pub fn time(&mut self) -> Result<i64, Malformed> {
        Ok(i64::from_be_bytes(self.take()?).saturating_add(EPOCH_2000_US))
    }

    fn c_string(&mut self) -> Result<&'a [u8], Malformed> {
        let (text, rest) = self.0.split_at(memchr::memchr(0, self.0).ok_or(TOO_SHORT)?);
        self.0 = &rest[1..];
        Ok(text)
    }

    fn name(&mut self) -> Result<String, Malformed> {
        Ok(String::from_utf8_lossy(self.c_string()?).into_owned())
    }

    fn wal_message(&mut self, is_truncated: bool) -> Result<Change<'a>, Malformed> {
        let is_transactional = self.byte()? == 1;
        let _lsn = self.lsn()?;
        if is_truncated {
            // Any role can write a WAL message, so a prefix that is too long to keep must not cause a fault.
            let prefix = self.c_string().unwrap_or_default();
            let content = if self.u32().is_ok() { self.0 } else { &[] };
            return Ok(Change::Message { prefix, content, is_transactional });
        }
        let prefix = self.c_string()?;
        let length = self.u32()? as usize;
        let content = self.0.get(..length).ok_or(TOO_SHORT)?;
        Ok(Change::Message { prefix, content, is_transactional })
    }

    fn relation(&mut self) -> Result<Relation, Malformed> {
        let oid = self.u32()?;
        let schema = self.name()?;
        let name = self.name()?;
        let identity = self.byte()?;
        let column_count = u16::from_be_bytes(self.take()?);
        let mut columns = Vec::new();
        for _ in 0..column_count {
            let flags = self.byte()?;
            let name = self.name()?;
            let type_oid = self.u32()?;
            let modifier = self.u32()?;
            columns.push(RelationColumn {
                name,
                type_oid,
                modifier: modifier as i32,
                is_in_identity: flags & 1 == 1,
            });
        }
        Ok(Relation { oid, name: TableName { schema, name }, columns, has_full_identity: identity == b'f' })
    }

    /// Reads the rows of an insert (`I`), update (`U`) or delete (`D`). Each row has a tag: `N` for the new
    /// row, `O` for the whole old row, and `K` for the old row's replica identity.
    fn row_change(&mut self, kind: u8, is_truncated: bool) -> Result<RowChange<'a>, Malformed> {
        let tag = self.byte()?;
        let values = self.row(is_truncated)?;
        let old = |values| OldRow { values, is_whole: tag == b'O' };
        Ok(match (kind, tag) {
            (b'I', b'N') => RowChange::Insert(values),
            (b'U', b'N') => RowChange::Update(None, values),
            (b'U', b'K' | b'O') if self.byte()? == b'N' => {
                RowChange::Update(Some(old(values)), self.row(is_truncated)?)
            }
            (b'D', b'K' | b'O') => RowChange::Delete(old(values)),
            _ => return Err(Malformed("a change without the rows that belong to it")),
        })
    }

    fn row(&mut self, is_truncated: bool) -> Result<Vec<Value<'a>>, Malformed> {
        let count = u16::from_be_bytes(self.take()?).into();
        let mut row = Vec::with_capacity(count);
        while row.len() < count {
            row.push(self.value(is_truncated)?);
        }
        Ok(row)
    }

    fn value(&mut self, is_truncated: bool) -> Result<Value<'a>, Malformed> {
        match self.byte()? {
            b'n' => Ok(Value::Null),
            b'u' => Ok(Value::Unsent),
            OMITTED_VALUE if is_truncated => Ok(Value::Omitted),
            b't' => {
                let length = self.u32()? as usize;
                let (text, rest) = self.0.split_at_checked(length).ok_or(TOO_SHORT)?;
                self.0 = rest;
                Ok(Value::Text(text))
            }
            _ => Err(Malformed("a value that is not text")),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn insert(row: &[Value<'_>]) -> Vec<u8> {
        let mut bytes = [&b"I\0\0\0\x07N"[..], &(row.len() as u16).to_be_bytes()].concat();
        for value in row {
            match value {
                Value::Null => bytes.push(b'n'),
                Value::Unsent => bytes.push(b'u'),
                Value::Omitted => bytes.push(OMITTED_VALUE),
                Value::Text(text) => {
                    bytes.extend([&b"t"[..], &(text.len() as u32).to_be_bytes(), text].concat())
                }
            }
        }
        bytes
    }

    #[test]
    fn each_kind_of_message_is_read() {
        let name = TableName { schema: "s".into(), name: "T".into() };
        let one = Value::Text(b"1");
        let row = |change| Change::Row { table_oid: 7, change };
        let cases: [(&[u8], Change<'_>); 10] = [
            (
                b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02nu",
                row(RowChange::Update(
                    Some(OldRow { values: vec![one, Value::Null], is_whole: false }),
                    vec![Value::Null, Value::Unsent],
                )),
            ),
            (
                b"D\0\0\0\x07O\0\x01t\0\0\0\x011",
                row(RowChange::Delete(OldRow { values: vec![one], is_whole: true })),
            ),
            (b"T\0\0\0\x02\0\0\0\0\x07\0\0\0\x08", Change::Truncate { table_oids: vec![7, 8] }),
            (
                b"M\x01\0\0\0\0\0\0\0\x09p\0\0\0\0\x01c",
                Change::Message { prefix: b"p", content: b"c", is_transactional: true },
            ),
            (
                b"B\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\x01\0\0\0\x05",
                Change::Begin(Transaction { commit_lsn: Lsn(9), xid: 5, commit_time_us: EPOCH_2000_US + 1 }),
            ),
            (
                b"C\0\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\x0a\0\0\0\0\0\0\0\0",
                Change::Commit { end_lsn: Lsn(10), commit_time_us: EPOCH_2000_US },
            ),
            (
                b"R\0\0\0\x07s\0T\0d\0\x01\x01id\0\0\0\0\x11\xff\xff\xff\xff",
                Change::Relation(Relation {
                    oid: 7,
                    name,
                    has_full_identity: false,
                    columns: vec![RelationColumn {
                        name: "id".into(),
                        type_oid: 17,
                        modifier: -1,
                        is_in_identity: true,
                    }],
                }),
            ),
            (b"Y\0\0\x40\0\0bytea\0", Change::Type { oid: 16384, name: "bytea".into() }),
            (b"Y\0\0\x40\0mine\0bytea\0", Change::Type { oid: 16384, name: "bytea".into() }),
            (b"A\0\0\0\x05\0\0\0\x06", Change::Ignored),
        ];
        for (bytes, expected) in cases {
            assert_eq!(read(bytes, false).unwrap(), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_row_reads_back_and_a_truncated_row_is_never_taken_as_complete(values in vec((0..4u8, vec(any::<u8>(), 0..20)), 0..8), cut in any::<prop::sample::Index>()) {
            let row: Vec<_> = values.iter().map(|(kind, text)| match kind {
                0 => Value::Null,
                1 => Value::Unsent,
                _ => Value::Text(text),
            }).collect();
            let bytes = insert(&row);
            prop_assert_eq!(read(&bytes, false).unwrap(), Change::Row { table_oid: 7, change: RowChange::Insert(row.clone()) });
            let head = &bytes[..cut.index(bytes.len())];
            prop_assert!(read(head, false).is_err());
            prop_assert!(read(head, true).is_err());
        }

        #[test]
        fn arbitrary_bytes_never_cause_a_panic_or_invented_data(tag in prop::sample::select(&b"BCRYIUDTMA?"[..]), rest in vec(prop::sample::select(&b"\0\0\0\x01\x02NKOtnu\xff"[..]), 0..60)) {
            let bytes = [&[tag][..], &rest].concat();
            if let Ok(Change::Row { change: RowChange::Insert(row), .. }) = read(&bytes, false) {
                prop_assert!(insert(&row).len() <= bytes.len());
            }
        }
    }
}
