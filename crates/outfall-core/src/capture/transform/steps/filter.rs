//! `Filter` drops every record for which its condition holds.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::transform::kind::{KAFKA, Kind, Parsed, Transform};
use crate::capture::transform::options::Options;
use crate::capture::transform::record::{Place, Record};

pub const KIND: Kind = Kind { name: "Filter", package: KAFKA, has_parts: false, options: &[], parse };

#[derive(Debug)]
struct Filter;

fn parse(_: &Options<'_>, _: Part) -> Parsed {
    Ok(Arc::new(Filter))
}

impl Transform for Filter {
    fn apply(&self, _: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        record.is_dropped = true;
        Ok(())
    }

    fn drops_records(&self) -> bool {
        true
    }
}
