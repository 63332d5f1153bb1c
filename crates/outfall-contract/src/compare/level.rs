//! The compatibility levels of a schema registry, such as `BACKWARD` and `FULL_TRANSITIVE`.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level {
    /// The new schema must be able to read what an old one wrote.
    pub backward: bool,
    /// An old schema must be able to read what the new one writes.
    pub forward: bool,
    /// The rules apply to every earlier version, and not only to the latest.
    pub transitive: bool,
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

    /// Parses one of [`Level::NAMES`], in any case. A hyphen or a space may replace the underscore.
    pub fn parse(text: &str) -> Option<Level> {
        let name = text.trim().replace(['-', ' '], "_").to_ascii_uppercase();
        if !Level::NAMES.contains(&name.as_str()) {
            return None;
        }
        let is_full = name.starts_with("FULL");
        Some(Level {
            backward: is_full || name.starts_with("BACKWARD"),
            forward: is_full || name.starts_with("FORWARD"),
            transitive: name.ends_with("_TRANSITIVE"),
        })
    }

    /// What a subject at this level cannot promise, as a sentence. It is `None` for `FULL_TRANSITIVE`.
    pub fn risk(self) -> Option<&'static str> {
        Some(match (self.backward, self.forward, self.transitive) {
            (true, true, true) => return None,
            (true, true, false) => "Only neighbouring versions are then sure to read each other's events.",
            (true, false, true) => "A consumer of an earlier version may then fail on new events.",
            (true, false, false) => {
                "A consumer of an earlier version may then fail on new events, and only the latest version is compared."
            }
            (false, true, true) => "A consumer of the new version may then fail on earlier events.",
            (false, true, false) => {
                "A consumer of the new version may then fail on earlier events, and only the latest version is compared."
            }
            (false, false, _) => "The registry then checks nothing.",
        })
    }

    pub fn name(self) -> &'static str {
        match (self.backward, self.forward, self.transitive) {
            (false, false, _) => "NONE",
            (true, false, false) => "BACKWARD",
            (false, true, false) => "FORWARD",
            (true, true, false) => "FULL",
            (true, false, true) => "BACKWARD_TRANSITIVE",
            (false, true, true) => "FORWARD_TRANSITIVE",
            (true, true, true) => "FULL_TRANSITIVE",
        }
    }
}
