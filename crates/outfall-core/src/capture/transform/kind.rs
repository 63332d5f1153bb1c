//! What every transform has to provide.

use std::fmt::Debug;
use std::sync::Arc;

use super::options::{BadOption, Options};
use super::record::{Place, Record};
use crate::capture::derived::Part;
use crate::capture::pattern::Rewrite;

pub(super) const KAFKA: &str = "org.apache.kafka.connect.transforms";
pub(super) const DEBEZIUM: &str = "io.debezium.transforms";
/// Outfall accepts this option, and keeps a null as it is whatever the option says.
pub(super) const NULL_DEFAULTS: &str = "replace.null.with.default";

pub(super) type Parsed = Result<Arc<dyn Transform>, BadOption>;

/// One class of transform.
#[derive(Debug)]
pub struct Kind {
    pub name: &'static str,
    pub(super) package: &'static str,
    /// The class has the variants `$Key` and `$Value`.
    pub(super) has_parts: bool,
    pub options: &'static [&'static str],
    pub(super) parse: fn(&Options<'_>, Part) -> Parsed,
}

impl Kind {
    /// This option of `MaskField` and `ReplaceField` is Outfall's own. Kafka Connect ignores a field that is missing, so
    /// after a column's rename it publishes what the step was meant to hide.
    pub const MISSING_FIELDS: &str = "missing.fields";
}

pub(super) trait Transform: Debug + Send + Sync {
    /// An error is a clause that can follow "because". It must not show any of the record's values.
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String>;

    /// How the transform renames topics. The route does that, before any record arrives.
    fn rewrite(&self) -> Option<&Rewrite> {
        None
    }

    /// The names of the headers that the transform adds or drops.
    fn header_names(&self) -> &[String] {
        &[]
    }

    fn drops_records(&self) -> bool {
        false
    }

    /// The part of a record in which the transform masks or removes fields.
    fn hides_fields_of(&self) -> Option<Part> {
        None
    }

    /// Whether the transform masks or removes a field with this name.
    fn hides(&self, _field: &str) -> bool {
        false
    }

    fn replaces_key(&self) -> bool {
        false
    }
}
