//! Builds the topic name of an outbox row.

use super::config::OutboxConfig;
use crate::capture::bad_row::BadRow;
use crate::capture::cell::Cell;
use crate::capture::columns::ColumnResolver;
use crate::capture::format::Format;
use crate::capture::path_columns::PathColumns;
use crate::capture::template::{Template, check_topic_name};
use crate::capture::transform::Chain;
use crate::event::Value;
use crate::text::quoted;

#[derive(Debug)]
pub struct TopicEncoder {
    template: Template,
    /// The column for each of the template's placeholders.
    cells: Vec<Cell>,
    /// `None` if no step renames topics.
    renames: Option<Chain>,
}

impl TopicEncoder {
    pub fn new(outbox: &OutboxConfig, columns: &mut ColumnResolver<'_>) -> TopicEncoder {
        let paths = outbox.topic.paths();
        TopicEncoder {
            template: outbox.topic.clone(),
            cells: paths.iter().map(|path| columns.require_path("topic", path, Format::Raw)).collect(),
            renames: outbox.transforms.renames_topics().then(|| outbox.transforms.clone()),
        }
    }

    /// Appends the row's topic to `out`. Fails if it is not a legal topic name.
    pub fn write(&self, row: &[Value<'_>], out: &mut Vec<u8>) -> Result<(), BadRow> {
        let start = out.len();
        self.render_template(row, out)?;
        if let Some(chain) = &self.renames {
            let renamed =
                chain.topic_of(&String::from_utf8_lossy(&out[start..])).map_err(|why| BadRow(why.into()))?;
            out.splice(start.., renamed.into_bytes());
        }
        check_topic(&out[start..])
    }

    /// Returns the template with whole columns filled in, even where it names a member. `None` if one has no text.
    pub fn with_whole_columns(&self, row: &[Value<'_>], paths: &PathColumns) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        let text = |placeholder: usize| paths.column_of(&self.cells[placeholder]).text(row).ok().flatten();
        self.template.render(&mut out, |placeholder| text(placeholder).ok_or(())).ok()?;
        Some(out)
    }

    /// Appends the template with the row's values filled in, without rewriting or checking the result.
    pub fn render_template(&self, row: &[Value<'_>], out: &mut Vec<u8>) -> Result<(), BadRow> {
        self.template.render(out, |placeholder| {
            let cell = &self.cells[placeholder];
            cell.text(row)?.ok_or_else(|| {
                let column = quoted(&cell.name);
                BadRow(format!("its column {column} is NULL, and the topic {} needs it", self.template))
            })
        })
    }
}

pub fn check_topic(topic: &[u8]) -> Result<(), BadRow> {
    check_topic_name(topic)
        .map_err(|rule| BadRow(format!("its topic would be {}, but {rule}", quoted(topic))))
}
