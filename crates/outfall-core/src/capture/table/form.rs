//! The form of a key, a value or a header, worked out once for each version of a table. It is text
//! with gaps, so that a record costs only what differs from the last.

use super::encoder::ChangeOrigin;
use super::facts::{EnvelopeField, Names};
use crate::capture::bad_row::BadRow;
use crate::capture::cell::{Cell, Format};
use crate::capture::typed::{Datum, Schema, write_json_text};
use crate::event::Value;

/// The columns of a key or of a row.
#[derive(Debug)]
pub struct Members(Vec<Member>);

#[derive(Debug)]
struct Member {
    cell: Cell,
    /// For JSON, with the comma before it.
    label: Vec<u8>,
    unavailable: Datum<'static>,
}

/// A row, and whether a NULL in it means just that. Otherwise the WAL has kept only its key.
pub type Image<'a> = (&'a [Value<'a>], bool);

impl Members {
    pub fn new(cells: Vec<Cell>, placeholder: &[u8]) -> Members {
        let member = |cell: Cell| Member {
            label: label(&cell.name, true),
            unavailable: cell.field.unavailable(placeholder),
            cell,
        };
        Members(cells.into_iter().map(member).collect())
    }

    pub fn cells(&self) -> impl ExactSizeIterator<Item = &Cell> {
        self.0.iter().map(|member| &member.cell)
    }

    pub fn schema(&self, name: String) -> Schema {
        Schema::record(
            Some(name),
            self.cells().map(|cell| (cell.name.clone(), cell.field.schema.clone())).collect(),
        )
    }

    fn write(&self, (row, is_whole): Image<'_>, is_json: bool, out: &mut Vec<u8>) -> Result<(), BadRow> {
        for member in &self.0 {
            let read;
            let datum = match row.get(member.cell.at) {
                Some(Value::Unsent) => &member.unavailable,
                Some(Value::Null) if !is_whole => &member.cell.field.stand_in,
                _ => {
                    read = member.cell.datum(member.cell.text(row)?)?;
                    &read
                }
            };
            if is_json {
                put_label(&member.label, out);
                datum.write_json(out);
            } else if *datum != Datum::Null {
                put_label(&label(&member.cell.name, false), out);
                datum.write_string(out);
            }
        }
        Ok(())
    }
}

fn label(name: &str, is_json: bool) -> Vec<u8> {
    let mut label = vec![b','];
    if is_json {
        write_json_text(name.as_bytes(), &mut label)
    } else {
        label.extend(name.bytes())
    }
    label.push(if is_json { b':' } else { b'=' });
    label
}

/// A struct's first member has no comma.
fn put_label(label: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(
        &label[usize::from(out.ends_with(if label.ends_with(b"=") { b"Struct{" } else { b"{" }))..],
    );
}

#[derive(Debug)]
enum Piece {
    Text(Vec<u8>),
    Label(Vec<u8>),
    Fact(EnvelopeField),
    /// The members of the new row, or where there is none, of the old one.
    Row,
    /// A member that is the whole old or new row, or null.
    Before,
    After,
    IsDeleted,
}

/// What a form is filled with.
#[derive(Clone, Copy)]
pub struct Filling<'a> {
    pub op: u8,
    pub before: Option<Image<'a>>,
    pub after: Option<Image<'a>>,
    pub origin: &'a ChangeOrigin<'a>,
}

#[derive(Debug)]
pub struct Form {
    pieces: Vec<Piece>,
    is_json: bool,
}

impl Form {
    /// `fill` adds what stands inside any wrapper for the schema.
    pub fn new(format: Format, schema: impl FnOnce() -> Schema, fill: impl FnOnce(&mut Form)) -> Form {
        let mut form = Form { pieces: Vec::new(), is_json: format != Format::String };
        if format.has_schema() {
            form.text(&schema().preamble());
        }
        fill(&mut form);
        if format.has_schema() {
            form.text(b"}");
        }
        form
    }

    pub fn text(&mut self, text: &[u8]) {
        match self.pieces.last_mut() {
            Some(Piece::Text(last) | Piece::Label(last)) => last.extend_from_slice(text),
            _ => self.pieces.push(Piece::Text(text.into())),
        }
    }

    pub fn record(&mut self, fill: impl FnOnce(&mut Form)) {
        self.text(if self.is_json { b"{" } else { b"Struct{" });
        fill(self);
        self.text(b"}");
    }

    pub fn label(&mut self, name: &str) {
        let label = label(name, self.is_json);
        match self.pieces.last_mut() {
            Some(Piece::Text(last) | Piece::Label(last)) => put_label(&label, last),
            _ => self.pieces.push(Piece::Label(label)),
        }
    }

    /// Java's text for a struct leaves such a member out.
    pub fn null_member(&mut self, name: &str) {
        if self.is_json {
            self.label(name);
            self.text(b"null");
        }
    }

    pub fn member(&mut self, name: &str, fact: EnvelopeField, names: &Names<'_>) {
        if fact.constant(names) == Some(Datum::Null) {
            return self.null_member(name);
        }
        self.label(name);
        self.fact(fact, names);
    }

    pub fn fact(&mut self, fact: EnvelopeField, names: &Names<'_>) {
        let Some(datum) = fact.constant(names) else { return self.pieces.push(Piece::Fact(fact)) };
        let mut text = Vec::new();
        if self.is_json {
            datum.write_json(&mut text)
        } else {
            datum.write_string(&mut text)
        }
        self.text(&text);
    }

    pub fn row(&mut self) {
        self.pieces.push(Piece::Row);
    }

    pub fn both_rows(&mut self) {
        self.pieces.extend([Piece::Before, Piece::After]);
    }

    pub fn is_deleted(&mut self) {
        self.pieces.push(Piece::IsDeleted);
    }

    pub fn write(&self, members: &Members, filling: Filling<'_>, out: &mut Vec<u8>) -> Result<(), BadRow> {
        let is_json = self.is_json;
        for piece in &self.pieces {
            match piece {
                Piece::Text(text) => out.extend_from_slice(text),
                Piece::Label(label) => put_label(label, out),
                Piece::Fact(fact) => fact.write(filling.origin, filling.op, is_json, out),
                Piece::Row => {
                    filling.after.or(filling.before).map_or(Ok(()), |row| members.write(row, is_json, out))?
                }
                Piece::Before => nest([",\"before\":", ",before="], members, filling.before, is_json, out)?,
                Piece::After => nest([",\"after\":", ",after="], members, filling.after, is_json, out)?,
                Piece::IsDeleted => {
                    let text: &[u8] = if filling.op == b'd' { b"\"true\"" } else { b"\"false\"" };
                    out.extend_from_slice(if is_json { text } else { &text[1..text.len() - 1] });
                }
            }
        }
        Ok(())
    }
}

fn nest(
    labels: [&str; 2],
    members: &Members,
    row: Option<Image<'_>>,
    is_json: bool,
    out: &mut Vec<u8>,
) -> Result<(), BadRow> {
    if is_json || row.is_some() {
        put_label(labels[usize::from(!is_json)].as_bytes(), out);
    }
    match row {
        Some(row) => {
            out.extend_from_slice(if is_json { b"{" } else { b"Struct{" });
            members.write(row, is_json, out)?;
            out.push(b'}');
        }
        None if is_json => out.extend_from_slice(b"null"),
        None => {}
    }
    Ok(())
}
