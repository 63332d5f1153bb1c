//! What a change of schema breaks, and who must deploy first.

mod meaning;
mod reading;

use std::fmt;

use outfall_core::text::quoted;
use serde::Serialize;

use crate::schema::Schema;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level {
    /// The new schema reads what an old one wrote.
    pub backward: bool,
    /// An old schema reads what the new one writes.
    pub forward: bool,
    /// Every old one, and not only the latest.
    pub transitive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Compatible,
    CannotTell,
    Incompatible,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// A JSON pointer, with `*` for the items of an array or a map.
    pub path: String,
    pub verdict: Verdict,
    /// Completes the path.
    pub why: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Difference {
    /// Why the new schema cannot read what the old one wrote.
    pub backward: Vec<Finding>,
    pub forward: Vec<Finding>,
    /// What every reader reads without an error, and takes for something else.
    pub silent: Vec<Finding>,
}

impl Level {
    pub const FULL: Level = Level { backward: true, forward: true, transitive: false };
    pub const NONE: Level = Level { backward: false, forward: false, transitive: false };
    pub const NAMES: [&str; 7] = [
        "NONE",
        "BACKWARD",
        "FORWARD",
        "FULL",
        "BACKWARD_TRANSITIVE",
        "FORWARD_TRANSITIVE",
        "FULL_TRANSITIVE",
    ];

    pub fn parse(text: &str) -> Option<Level> {
        let at = Level::NAMES
            .iter()
            .position(|name| name.eq_ignore_ascii_case(&text.trim().replace(['-', ' '], "_")))?;
        let sides = if at > 3 { at - 3 } else { at };
        Some(Level { backward: sides & 1 != 0, forward: sides & 2 != 0, transitive: at > 3 })
    }

    pub fn name(self) -> &'static str {
        Level::NAMES
            [usize::from(self.backward) + 2 * usize::from(self.forward) + 3 * usize::from(self.transitive)]
    }
}

impl Finding {
    fn new(verdict: Verdict, why: String) -> Finding {
        Finding { path: String::new(), verdict, why }
    }

    fn within(&self, step: &str) -> Finding {
        Finding { path: format!("{step}{}", self.path), ..self.clone() }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let doubt = if self.verdict == Verdict::CannotTell { "cannot tell: " } else { "" };
        write!(
            f,
            "{doubt}{} {}",
            if self.path.is_empty() { "the event".into() } else { quoted(&self.path) },
            self.why
        )
    }
}

fn worst<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Verdict {
    findings.into_iter().map(|finding| finding.verdict).max().unwrap_or(Verdict::Compatible)
}

/// With `is_latest` false, other versions lie between the two. A field that went and one that came are then no rename.
pub fn compare(old: &Schema, new: &Schema, is_latest: bool) -> Difference {
    if old.format() != new.format() {
        let why = format!("changes its format from {} to {}", old.format().name(), new.format().name());
        let findings = vec![Finding::new(Verdict::Incompatible, why)];
        return Difference { backward: findings.clone(), forward: findings, silent: Vec::new() };
    } else if old.documents.iter().map(|one| &one.text).eq(new.documents.iter().map(|one| &one.text))
        && old.message_path() == new.message_path()
    {
        return Difference::default();
    }
    Difference {
        backward: reading::obstacles(&new.model, &old.model, ["new", "old"]),
        forward: reading::obstacles(&old.model, &new.model, ["old", "new"]),
        silent: meaning::changes(&old.model, &new.model, is_latest),
    }
}

impl Difference {
    /// Those that the level cares about.
    pub fn against(&self, level: Level) -> impl Iterator<Item = &Finding> {
        self.backward
            .iter()
            .filter(move |_| level.backward)
            .chain(self.forward.iter().filter(move |_| level.forward))
    }

    /// As a registry would give it, so silent changes do not count.
    pub fn verdict(&self, level: Level) -> Verdict {
        worst(self.against(level))
    }
}

/// From the verdicts backward and forward.
pub fn deployment(differences: &[Difference]) -> (&'static str, &'static str) {
    let [backward, forward] = [true, false].map(|is_back| {
        worst(differences.iter().flat_map(|one| if is_back { &one.backward } else { &one.forward }))
    });
    match (backward, forward) {
        _ if differences.iter().any(|one| !one.silent.is_empty()) => {
            ("none", "No order of deployment is safe. Add a new field, or a new version of the event.")
        }
        (Verdict::Compatible, Verdict::Compatible) => {
            ("any", "Producers and consumers can deploy in any order.")
        }
        (Verdict::Compatible, _) => {
            ("consumers-first", "Deploy every consumer first, and then the producer.")
        }
        (_, Verdict::Compatible) => (
            "producer-first",
            "Deploy the producer first, and each consumer once it has read the old events.",
        ),
        (Verdict::Incompatible, Verdict::Incompatible) => {
            ("none", "No order of deployment is safe. Add a new field, or a new version of the event.")
        }
        _ => ("cannot-tell", "Cannot tell which side must deploy first."),
    }
}
