//! One problem that a comparison found, and how certain it is.

use std::fmt;

use outfall_core::text::quoted;
use serde::Serialize;

/// The variants are ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Compatible,
    CannotTell,
    Incompatible,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// A JSON pointer to the field, with `*` for the items of an array or a map. It is empty for the whole event.
    pub path: String,
    pub verdict: Verdict,
    /// The rest of a sentence whose subject is the path, such as "can be absent under the old schema".
    pub why: String,
}

impl Verdict {
    /// The worst verdict among the findings, or `Compatible` if there are none.
    pub(super) fn worst<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Verdict {
        findings.into_iter().map(|finding| finding.verdict).max().unwrap_or(Verdict::Compatible)
    }
}

impl Finding {
    pub(super) fn incompatible(why: impl Into<String>) -> Finding {
        Finding { path: String::new(), verdict: Verdict::Incompatible, why: why.into() }
    }

    pub(super) fn cannot_tell(why: impl Into<String>) -> Finding {
        Finding { path: String::new(), verdict: Verdict::CannotTell, why: why.into() }
    }

    /// Puts the JSON pointer `parent` before the finding's path.
    pub(super) fn within(mut self, parent: &str) -> Finding {
        self.path.insert_str(0, parent);
        self
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.verdict == Verdict::CannotTell { "cannot tell: " } else { "" };
        let subject = if self.path.is_empty() { "the event".into() } else { quoted(&self.path) };
        write!(f, "{prefix}{subject} {}", self.why)
    }
}

/// Says which version is reading and which is writing, for a finding's text. Each is "old" or "new".
#[derive(Clone, Copy)]
pub struct Direction {
    pub reader: &'static str,
    pub writer: &'static str,
}

impl Direction {
    pub const BACKWARD: Direction = Direction { reader: "new", writer: "old" };
    pub const FORWARD: Direction = Direction { reader: "old", writer: "new" };
}
