//! Reads the servers of a process that has no connector file: a worker's own cluster, and the route map's.
//!
//! Flags give the addresses. If a login needs more than that, `--logins` names a file with the `[postgres]`,
//! `[kafka]` and `[aws]` sections of a connector file. Other sections are ignored, so it may be a whole
//! connector file. A flag wins over the file.

use std::path::Path;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::connector_file;
use super::environment::Environment;
use super::section::{Document, Section};
use super::worker_defaults::WorkerDefaults;
use crate::kafka;
use crate::postgres::Conninfo;
use crate::support::credentials::aws;
use crate::support::files::read_text;

/// A flag, and the key in the file that it overrides.
struct Flag<'a> {
    section: &'static str,
    key: &'static str,
    value: Option<&'a str>,
}

/// Returns the database and the Kafka cluster of the route map.
pub fn route_map_servers(
    database: Option<&str>,
    brokers: Option<&str>,
    file: Option<&Path>,
) -> Result<(Conninfo, kafka::Settings), Vec<Fault>> {
    let flags = [
        Flag { section: "postgres", key: "url", value: database },
        Flag { section: "kafka", key: "brokers", value: brokers },
    ];
    let fix =
        "Give --database and --brokers, or use --logins to name a file with [postgres] and [kafka] sections.";
    read(file, &flags, fix, |root, environment, aws| {
        let conninfo = root
            .subsection("postgres")
            .and_then(|mut section| connector_file::read_conninfo(&mut section, environment, aws));
        let cluster = read_cluster(root, "routes", environment, aws);
        conninfo.zip(cluster)
    })
}

/// Returns the Kafka cluster of a worker.
pub fn worker_cluster(brokers: Option<&str>, file: Option<&Path>) -> Result<kafka::Settings, Vec<Fault>> {
    let flags = [Flag { section: "kafka", key: "brokers", value: brokers }];
    let fix = "Give --brokers, or use --logins to name a file with a [kafka] section.";
    read(file, &flags, fix, |root, environment, aws| read_cluster(root, "connectors", environment, aws))
}

/// Reads `[kafka]`. `name` takes the place of a connector's name in the defaults.
fn read_cluster(
    root: &mut Section<'_>,
    name: &str,
    environment: &Environment<'_>,
    aws: &aws::Settings,
) -> Option<kafka::Settings> {
    let section = root.subsection("kafka")?;
    Some(connector_file::read_kafka(section, name, environment, aws)?.settings)
}

/// Merges the flags into the file, and passes the result to `read_servers`.
/// `fix` is shown if the file cannot be read, or a server is missing.
fn read<T>(
    path: Option<&Path>,
    flags: &[Flag<'_>],
    fix: &str,
    read_servers: impl FnOnce(&mut Section<'_>, &Environment<'_>, &aws::Settings) -> Option<T>,
) -> Result<T, Vec<Fault>> {
    let file = path.map_or("the arguments".into(), |path| printable(path.as_os_str().as_encoded_bytes()));
    let refuse = |why: &str| vec![Fault::new(Code::File, format!("{file} {why}"), fix)];
    let text = match path {
        Some(path) => read_text(path).map_err(|why| refuse(&why))?,
        None => String::new(),
    };
    let mut table = DeTable::parse(&text).map_err(|_| refuse("is not TOML"))?.into_inner();
    for flag in flags {
        apply_flag(&mut table, flag);
    }

    let defaults = WorkerDefaults::default();
    let environment = Environment::for_file(path.unwrap_or(Path::new("")), &defaults);
    let document = Document {
        file: &file,
        text: &text,
        // A value may have come from a flag, so messages give no line number.
        origins: &[(0, String::new())],
        environment: &environment,
        problems: Default::default(),
    };
    let mut root = Section::new(&document, String::new(), 0, &table);
    let aws = root.subsection("aws").map(connector_file::read_aws).unwrap_or_default();
    let servers = read_servers(&mut root, &environment, &aws);
    let problems = document.problems.take();
    if !problems.is_empty() {
        return Err(problems.into_iter().map(|(_, fault)| fault).collect());
    }
    servers.ok_or_else(|| refuse("must name each server"))
}

/// Adds the flag's section if the file lacks it, and replaces the flag's key if the flag has a value.
fn apply_flag<'a>(root: &mut DeTable<'a>, flag: &Flag<'a>) {
    let typed_name = root.keys().find(|typed| typed.get_ref().eq_ignore_ascii_case(flag.section)).cloned();
    let name = typed_name.unwrap_or_else(|| without_span(flag.section.into()));
    let section = root.entry(name).or_insert_with(|| without_span(DeValue::Table(DeTable::new())));
    let Some(value) = flag.value else { return };
    let DeValue::Table(keys) = section.get_mut() else { return };
    let typed_keys: Vec<_> =
        keys.keys().filter(|typed| typed.get_ref().eq_ignore_ascii_case(flag.key)).cloned().collect();
    for typed in &typed_keys {
        keys.remove(typed);
    }
    keys.insert(without_span(flag.key.into()), without_span(DeValue::String(value.into())));
}

fn without_span<T>(value: T) -> Spanned<T> {
    Spanned::new(0..0, value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_wins_over_the_file_in_any_letter_case() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "[Kafka]\nBROKERS = 'file:1'\nproperties.linger.ms = 5").unwrap();
        let cluster = worker_cluster(Some("flag:2"), Some(file.path())).unwrap();
        assert_eq!(cluster.brokers, "flag:2");
        assert_eq!(cluster.properties["linger.ms"].initial(), "5");
        assert_eq!(worker_cluster(None, Some(file.path())).unwrap().brokers, "file:1");
    }
}
