//! A row of text, as both kinds of connection return it. Reading one cannot panic.

use std::str::FromStr;

use outfall_core::fault::Fault;
pub use postgres_protocol::escape::escape_literal as literal;

use super::error::Error;

#[derive(Debug)]
pub struct Row(pub Vec<Option<String>>);

impl Row {
    pub fn only(rows: Vec<Row>) -> Result<Row, Fault> {
        rows.into_iter().next().ok_or_else(unexpected)
    }

    pub fn optional<T: FromStr>(&self, at: usize) -> Result<Option<T>, Fault> {
        let text = self.0.get(at).ok_or_else(unexpected)?;
        text.as_ref().map(|text| text.parse().map_err(|_| unexpected())).transpose()
    }

    pub fn get<T: FromStr>(&self, at: usize) -> Result<T, Fault> {
        self.optional(at)?.ok_or_else(unexpected)
    }

    /// NULL counts as false.
    pub fn flag(&self, at: usize) -> bool {
        matches!(self.0.get(at), Some(Some(text)) if text == "t")
    }
}

fn unexpected() -> Fault {
    Error::Protocol("an answer of the wrong shape").fault("read Postgres's answer")
}

/// An SQL array of type `oid[]`.
pub fn oid_array(oids: &[u32]) -> String {
    format!("'{{{}}}'::oid[]", Vec::from_iter(oids.iter().map(u32::to_string)).join(","))
}
