//! A record on its way through a chain.

use std::fmt;
use std::sync::OnceLock;

use super::recipe::{Recipe, RecordFacts, Typed};
use crate::capture::derived::Part;
use crate::capture::format::Format;
use crate::capture::table::flat::FlatRows;
use crate::capture::typed::{Datum, Schema};
use crate::event::Header;

pub struct Record<'a> {
    pub key: Content<'a>,
    pub value: Content<'a>,
    /// The values are already encoded.
    pub headers: Vec<Header>,
    pub partition: Option<i32>,
    pub timestamp_ms: Option<i64>,
    /// Set if the value is an envelope that must become a flat row.
    pub unwrapping: Option<Unwrapping<'a>>,
    /// A value that cannot be converted is no error. This serves to find a record's key or schema, whatever its values.
    pub is_lenient: bool,
    /// The record serves only to find its key or whether it is dropped, so a field that a step is to hide may be missing.
    pub is_never_written: bool,
    pub(super) is_dropped: bool,
}

pub struct Unwrapping<'a> {
    pub flat: &'a FlatRows,
    pub is_delete: bool,
    /// The headers of `add_headers`, which the record gets when it is unwrapped.
    pub headers: Vec<Header>,
}

/// A key or a value.
pub struct Content<'a> {
    pub shape: &'a Shape,
    pub datum: Datum<'a>,
}

/// A schema at one point of a chain, with what each later step makes of it.
pub struct Shape {
    pub schema: Schema,
    /// Kafka Connect has no schema for a missing key, for a tombstone, or for anything that is built from one.
    pub is_schemaless: bool,
    /// One for each step. It is filled when that step first meets this shape.
    bindings: Box<[OnceLock<StepBindings>]>,
    preamble: OnceLock<Vec<u8>>,
}

/// All that one step builds from a shape, or the reason why it cannot.
type StepBindings = Result<Vec<Binding>, String>;

/// One thing that a step builds from a shape.
pub(super) struct Binding {
    shape: Shape,
    recipe: Recipe,
}

impl Shape {
    /// The default [`Schema`] stands for none.
    pub(super) fn new(schema: Schema, step_count: usize) -> Shape {
        Shape {
            is_schemaless: schema.kind.is_empty(),
            schema,
            bindings: (0..step_count).map(|_| OnceLock::new()).collect(),
            preamble: OnceLock::new(),
        }
    }

    /// See [`Schema::preamble`].
    pub fn preamble(&self) -> &[u8] {
        if self.is_schemaless {
            return b"{\"schema\":null,\"payload\":";
        }
        self.preamble.get_or_init(|| self.schema.preamble())
    }

    fn binding(&self, Typed { schema, recipe }: Typed) -> Binding {
        let mut shape = Shape::new(schema, self.bindings.len());
        shape.is_schemaless |= self.is_schemaless;
        Binding { shape, recipe }
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.schema.fmt(f)
    }
}

impl Content<'_> {
    pub fn is_null(&self) -> bool {
        self.datum == Datum::Null
    }
}

impl<'a> Record<'a> {
    pub fn new(key: Content<'a>, value: Content<'a>, headers: Vec<Header>) -> Record<'a> {
        Record {
            key,
            value,
            headers,
            partition: None,
            timestamp_ms: None,
            unwrapping: None,
            is_lenient: false,
            is_never_written: false,
            is_dropped: false,
        }
    }

    pub fn part(&self, part: Part) -> &Content<'a> {
        if part == Part::Key { &self.key } else { &self.value }
    }

    pub(super) fn set(&mut self, part: Part, content: Content<'a>) {
        *(if part == Part::Key { &mut self.key } else { &mut self.value }) = content;
    }

    /// Returns what the step at `place` builds from `part`. `bind` runs only for the first record with this shape.
    pub(super) fn bind(
        &self,
        part: Part,
        place: &Place<'_>,
        bind: impl FnOnce(Typed) -> Result<Vec<Typed>, String>,
    ) -> Result<&'a [Binding], String> {
        let shape = self.part(part).shape;
        let bindings = shape.bindings[place.step].get_or_init(|| {
            let outputs = bind(Typed::whole(shape.schema.clone()))?;
            Ok(outputs.into_iter().map(|typed| shape.binding(typed)).collect())
        });
        bindings.as_deref().map_err(String::clone)
    }

    /// Follows a binding that [`Record::bind`] has returned for `part`.
    pub(super) fn build(&self, part: Part, binding: &'a Binding) -> Result<Content<'a>, String> {
        let facts = RecordFacts {
            partition: self.partition,
            timestamp_ms: self.timestamp_ms,
            is_lenient: self.is_lenient,
        };
        Ok(Content { shape: &binding.shape, datum: binding.recipe.follow(&self.part(part).datum, facts)? })
    }

    /// Binds and builds one thing from `part`.
    pub(super) fn derive(
        &self,
        part: Part,
        place: &Place<'_>,
        bind: impl FnOnce(Typed) -> Result<Typed, String>,
    ) -> Result<Content<'a>, String> {
        self.build(part, &self.bind(part, place, |whole| Ok(vec![bind(whole)?]))?[0])
    }

    /// Replaces `part` with what `bind` makes of it. A null stays as it is, with its schema.
    pub(super) fn reshape(
        &mut self,
        part: Part,
        place: &Place<'_>,
        bind: impl FnOnce(Typed) -> Result<Typed, String>,
    ) -> Result<(), String> {
        if self.part(part).is_null() { Ok(()) } else { self.reshape_even_null(part, place, bind) }
    }

    /// Like [`Record::reshape`], but a null that has a schema gets the new schema.
    pub(super) fn reshape_even_null(
        &mut self,
        part: Part,
        place: &Place<'_>,
        bind: impl FnOnce(Typed) -> Result<Typed, String>,
    ) -> Result<(), String> {
        let is_null = self.part(part).is_null();
        if !(is_null && self.part(part).shape.is_schemaless) {
            let content = self.derive(part, place, bind)?;
            self.set(part, if is_null { Content { datum: Datum::Null, ..content } } else { content });
        }
        Ok(())
    }
}

/// What a step knows besides the record.
pub(super) struct Place<'a> {
    /// The step's index in its route.
    pub step: usize,
    pub topic: &'a str,
    /// The topic that this step gives the record, if it renames it.
    pub new_topic: Option<&'a str>,
    pub header_format: Format,
}
