//! Confluent's three ways to name the subject of a key's or a value's schema.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Key,
    Value,
}

impl Part {
    pub fn name(self) -> &'static str {
        if self == Part::Key { "key" } else { "value" }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SubjectStrategy {
    #[default]
    Topic,
    Record,
    TopicRecord,
}

impl SubjectStrategy {
    /// The name of each strategy in a connector file.
    pub const NAMES: [(&str, SubjectStrategy); 3] = [
        ("topic", SubjectStrategy::Topic),
        ("record", SubjectStrategy::Record),
        ("topic-record", SubjectStrategy::TopicRecord),
    ];

    pub(super) fn subject(
        self,
        topic: &str,
        part: Part,
        record_name: Option<&str>,
    ) -> Result<String, String> {
        let setting = if part == Part::Key { "key_subject" } else { "subject" };
        let part = part.name();
        match (self, record_name) {
            (SubjectStrategy::Topic, _) => Ok(format!("{topic}-{part}")),
            (SubjectStrategy::Record, Some(name)) => Ok(name.to_owned()),
            (SubjectStrategy::TopicRecord, Some(name)) => Ok(format!("{topic}-{name}")),
            (_, None) => Err(format!("its {part} is not a named record, so `{setting}` must be \"topic\"")),
        }
    }
}
