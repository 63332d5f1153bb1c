//! `RegexRouter` renames the topics that match a pattern.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::pattern::Rewrite;
use crate::capture::transform::kind::{KAFKA, Kind, Parsed, Transform};
use crate::capture::transform::options::Options;
use crate::capture::transform::record::{Place, Record};

pub const KIND: Kind =
    Kind { name: "RegexRouter", package: KAFKA, has_parts: false, options: &["regex", "replacement"], parse };

#[derive(Debug)]
pub struct RegexRouter(pub Rewrite);

fn parse(options: &Options<'_>, _: Part) -> Parsed {
    Ok(Arc::new(RegexRouter(options.topic_rewrite("regex", "replacement")?)))
}

impl Transform for RegexRouter {
    fn apply(&self, _: &Place<'_>, _: &mut Record<'_>) -> Result<(), String> {
        Ok(())
    }

    fn rewrite(&self) -> Option<&Rewrite> {
        Some(&self.0)
    }
}
