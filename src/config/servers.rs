//! The servers of a process that has no connector file to name them: from flags, and from a file
//! where a login needs more than they can say.

use std::path::Path;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use toml::{Table, Value};

use super::section::{Document, Section};
use super::substitute::Environment;
use super::worker::Defaults;
use super::{connector_file, login};
use crate::kafka;
use crate::postgres::Conninfo;
use crate::support::credentials::aws;
use crate::support::files::read_text;

/// `file` has the `[postgres]`, `[kafka]` and `[aws]` of a connector file, and may be one. Flags win over it.
pub fn route_map(
    database: Option<&str>,
    brokers: Option<&str>,
    file: Option<&Path>,
) -> Result<(Conninfo, kafka::Settings), Vec<Fault>> {
    let form =
        "Give --database and --brokers, or --logins a file with [postgres] and [kafka] as in a connector's.";
    read(
        file,
        &[("postgres", "url", database), ("kafka", "brokers", brokers)],
        form,
        |top, environment, aws| {
            let conninfo = top
                .get("postgres")
                .and_then(|field| login::postgres(&mut field.section()?, environment, aws));
            conninfo.zip(kafka(top, environment, aws, "routes"))
        },
    )
}

/// A worker's own cluster.
pub fn cluster(brokers: Option<&str>, file: Option<&Path>) -> Result<kafka::Settings, Vec<Fault>> {
    let form = "Give --brokers, or --logins a file with [kafka] as in a connector's.";
    read(file, &[("kafka", "brokers", brokers)], form, |top, environment, aws| {
        kafka(top, environment, aws, "connectors")
    })
}

fn kafka(
    top: &mut Section<'_>,
    environment: &Environment<'_>,
    aws: &aws::Settings,
    name: &str,
) -> Option<kafka::Settings> {
    Some(connector_file::kafka(top.get("kafka")?.section()?, name, environment, aws)?.0)
}

/// Each flag is a section, a key and a value.
fn read<T>(
    file: Option<&Path>,
    flags: &[(&str, &str, Option<&str>)],
    form: &str,
    take: impl FnOnce(&mut Section<'_>, &Environment<'_>, &aws::Settings) -> Option<T>,
) -> Result<T, Vec<Fault>> {
    let name = file.map_or("the arguments".into(), |path| printable(path.as_os_str().as_encoded_bytes()));
    let refuse = |why: &str| vec![Fault::new(Code::File, format!("{name} {why}"), form)];
    let text = file.map(read_text).transpose().map_err(|why| refuse(&why))?.unwrap_or_default();
    let mut table: Table = text.parse().map_err(|_| refuse("is not TOML"))?;
    for (section, key, flag) in flags.iter().copied() {
        let typed =
            table.keys().find(|typed| typed.eq_ignore_ascii_case(section)).cloned().unwrap_or(section.into());
        if let (Some(value), Value::Table(keys)) = (flag, table.entry(typed).or_insert(Table::new().into())) {
            keys.retain(|typed, _| !typed.eq_ignore_ascii_case(key));
            keys.insert(key.into(), value.into());
        }
    }
    let (text, defaults) = (table.to_string(), Defaults::default());
    let environment = Environment::of_file(file.unwrap_or(Path::new("")), &defaults);
    let merged = toml::de::DeTable::parse(&text).map_err(|_| refuse("is not TOML"))?;
    // The lines are those of the merged text, which nobody has seen.
    let origins = &[(0, String::new())];
    let document = Document {
        file: &name,
        text: &text,
        origins,
        environment: &environment,
        problems: Default::default(),
    };
    let mut top = Section::new(&document, String::new(), 0, merged.get_ref());
    let aws = top.get("aws").and_then(|field| field.section()).map(login::aws).unwrap_or_default();
    match (take(&mut top, &environment, &aws), document.problems.take()) {
        (Some(servers), problems) if problems.is_empty() => Ok(servers),
        (_, problems) if problems.is_empty() => Err(refuse("must name each server")),
        (_, problems) => Err(problems.into_iter().map(|(_, fault)| fault).collect()),
    }
}
