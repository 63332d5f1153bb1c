//! Translates the options for WAL messages into a `[[messages]]` section.
//!
//! Debezium publishes every WAL message by default, also those that other programs write for themselves. Outfall does so
//! only if the config shows that its consumers want them: it lists their prefixes, or decodes their content.

use outfall_core::capture::Pattern;

use super::common_keys::CommonKeys;
use super::name_adjustment::SectionKind;
use super::option_reader::OptionReader;
use super::toml_builder::{SectionBuilder, literals};
use super::transforms::{self, Role, Transform, Transforms};
use super::{before_router, outbox_router};

const INCLUDE: &str = "message.prefix.include.list";
const EXCLUDE: &str = "message.prefix.exclude.list";

pub fn section(
    reader: &mut OptionReader<'_>,
    common: &CommonKeys<'_>,
    chain: &Transforms,
) -> Option<SectionBuilder> {
    let topic = format!("{}.message", common.prefix);
    let decoding = chain.split_at(Role::Decode).filter(|(_, decode, _)| !decode.skips_topic(&topic));
    let mut prefixes = reader.list(INCLUDE);
    if prefixes.is_empty() && decoding.is_none() {
        reader
            .note_difference("WAL messages of other programs are not copied to the topic <prefix>.message.");
        return None;
    }
    reader.note_difference("A WAL message that is not transactional is skipped, with a warning.");
    if prefixes.is_empty() {
        prefixes.push(".*".to_owned());
    }
    let mut section = SectionBuilder::default();
    section.set("prefixes", literals(prefixes), INCLUDE);
    let excluded = reader.list(EXCLUDE);
    if !excluded.is_empty() {
        section.set("except", literals(excluded), EXCLUDE);
    }
    section.set_literal("trust", "every-role", INCLUDE);

    let mut steps = &chain.0[..];
    let mut format = "bytes";
    if let Some((before, decode, after)) = decoding {
        let may_apply =
            |transform: &Transform| !transform.skips_topic(&topic) && !transform.is_only_for_tombstones();
        if before.iter().any(|transform| transform.stock.is_some() && may_apply(transform)) {
            let fix = "Put it first in \"transforms\", or give the transforms before it a predicate that leaves messages out.";
            reader.refuse(&decode.type_key(), "follows another transform of the same messages", fix);
        }
        let key = format!("{}fields.null.include", decode.prefix);
        if reader.flag(&key) == Some(true) {
            section.set_literal("null_members", "keep", &key);
        }
        let routing = chain.split_at(Role::OutboxRouter).filter(|(earlier, router, _)| {
            let pattern = before_router::routed_topics(earlier, router).and_then(|it| Pattern::new(&it).ok());
            earlier.len() > before.len() && pattern.is_none_or(|pattern| pattern.matches(&topic))
        });
        if let Some(routing) = routing {
            section.set_literal("format", "typed-outbox", &decode.type_key());
            outbox_router::write_section(reader, &mut section, common, routing, (Some(&topic), Vec::new()));
            return Some(section);
        }
        (steps, format) = (after, "decoded");
    }
    section.set_literal("format", format, INCLUDE);
    common.write_prefix(&mut section, "source_name");
    transforms::write(&mut section, steps, false);
    common.write(reader, &mut section, SectionKind::SideTopic, &Vec::new());
    Some(section)
}
