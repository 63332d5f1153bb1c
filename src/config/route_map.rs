//! The route map's servers: from flags, and from a file where a login needs more than they can say.

use std::path::Path;

use toml::{Table, Value};

use super::section::{Document, Section};
use super::{Environment, connector, login};
use crate::credentials::read_text;
use crate::event::text::printable;
use crate::event::{Code, Fault};
use crate::kafka;
use crate::postgres::Conninfo;

/// `file` has the `[postgres]`, `[kafka]` and `[aws]` of a connector file, and may be one. Flags win over it.
pub fn route_map(
    database: Option<&str>,
    brokers: Option<&str>,
    file: Option<&Path>,
) -> Result<(Conninfo, kafka::Settings), Vec<Fault>> {
    let name = file.map_or("the arguments".into(), |path| printable(path.as_os_str().as_encoded_bytes()));
    let refuse = |why: &str, fix: &str| vec![Fault::new(Code::File, format!("{name} {why}"), fix)];
    let form =
        "Give --database and --brokers, or --logins a file with [postgres] and [kafka] as in a connector's.";
    let text = file.map(read_text).transpose().map_err(|why| refuse(&why, form))?.unwrap_or_default();
    let mut table: Table = text.parse().map_err(|_| refuse("is not TOML", form))?;
    for (section, key, flag) in [("postgres", "url", database), ("kafka", "brokers", brokers)] {
        let typed =
            table.keys().find(|typed| typed.eq_ignore_ascii_case(section)).cloned().unwrap_or(section.into());
        if let (Some(value), Value::Table(keys)) = (flag, table.entry(typed).or_insert(Table::new().into())) {
            keys.retain(|typed, _| !typed.eq_ignore_ascii_case(key));
            keys.insert(key.into(), value.into());
        }
    }
    let (text, environment) = (table.to_string(), Environment::of_file(file.unwrap_or(Path::new(""))));
    let merged = toml::de::DeTable::parse(&text).map_err(|_| refuse("is not TOML", form))?;
    let document =
        Document { file: &name, text: &text, environment: &environment, problems: Default::default() };
    let mut top = Section::new(&document, String::new(), 0, merged.get_ref());
    let aws = top.get("aws").and_then(|field| field.section()).map(login::aws).unwrap_or_default();
    let conninfo =
        top.get("postgres").and_then(|field| login::postgres(&mut field.section()?, &environment, &aws));
    let kafka = top.get("kafka").and_then(|field| connector::kafka(field.section()?, "routes", &aws));
    // The lines are those of the merged text, which nobody has seen.
    let without_line = |(_, fault): (usize, Fault)| {
        let cause = fault
            .cause
            .strip_prefix(&name)
            .and_then(|rest| rest.split_once(": "))
            .map(|(_, cause)| format!("{name}: {cause}"));
        Fault { cause: cause.unwrap_or(fault.cause), ..fault }
    };
    match (conninfo, kafka, document.problems.take()) {
        (Some(conninfo), Some((kafka, _)), problems) if problems.is_empty() => Ok((conninfo, kafka)),
        (.., problems) if problems.is_empty() => Err(refuse("must name a database", form)),
        (.., problems) => Err(problems.into_iter().map(without_line).collect()),
    }
}
