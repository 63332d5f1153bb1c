//! `ValueToKey` replaces the key with some fields of the value.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::transform::kind::{KAFKA, Kind, NULL_DEFAULTS, Parsed, Transform};
use crate::capture::transform::options::Options;
use crate::capture::transform::recipe::Typed;
use crate::capture::transform::record::{Place, Record};
use crate::capture::typed::Schema;

pub const KIND: Kind =
    Kind { name: "ValueToKey", package: KAFKA, has_parts: false, options: &["fields", NULL_DEFAULTS], parse };

#[derive(Debug)]
struct ValueToKey(Vec<String>);

fn parse(options: &Options<'_>, _: Part) -> Parsed {
    Ok(Arc::new(ValueToKey(options.require_list("fields")?)))
}

impl Transform for ValueToKey {
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        // With its old key, a tombstone would delete nothing.
        if record.value.is_null() {
            return Err(
                "the record is a tombstone, and has no fields. Drop tombstones, or mark deletes in the row"
                    .into(),
            );
        }
        record.key = record.derive(Part::Value, place, |value| {
            let fields = self.0.iter().map(|name| Ok((name.clone(), value.field(name)?)));
            Typed::record(&Schema::of("struct"), fields.collect::<Result<_, String>>()?)
        })?;
        Ok(())
    }

    fn replaces_key(&self) -> bool {
        true
    }
}
