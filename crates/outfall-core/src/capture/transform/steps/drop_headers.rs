//! `DropHeaders` removes every header that has one of the given names.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::transform::kind::{KAFKA, Kind, Parsed, Transform};
use crate::capture::transform::options::Options;
use crate::capture::transform::record::{Place, Record};

pub const KIND: Kind =
    Kind { name: "DropHeaders", package: KAFKA, has_parts: false, options: &["headers"], parse };

#[derive(Debug)]
struct DropHeaders(Vec<String>);

fn parse(options: &Options<'_>, _: Part) -> Parsed {
    Ok(Arc::new(DropHeaders(options.require_list("headers")?)))
}

impl Transform for DropHeaders {
    fn apply(&self, _: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        record.headers.retain(|header| !self.0.contains(&header.name));
        Ok(())
    }

    fn header_names(&self) -> &[String] {
        &self.0
    }
}
