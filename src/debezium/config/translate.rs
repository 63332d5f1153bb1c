//! Translates a whole Debezium config into a connector file, and loads the result.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::fault::Fault;

use super::common_keys::CommonKeys;
use super::connect_config::{CONNECTOR_CLASS, ConnectConfig, is_connector_class, mask_secret, without_salt};
use super::converters::Converters;
use super::forms::{server, strimzi};
use super::option_reader::{Findings, OptionReader};
use super::server_names::name_in_file;
use super::toml_builder::{RenderedFile, SectionBuilder};
use super::{converters, kafka, postgres, release, release_checks, side_topics, sources, transforms};
use crate::config::{Environment, Loaded, connector_file};

pub struct Translation {
    /// The text of the connector file. It is complete only if there are no problems.
    pub text: String,
    /// Each problem, with the option that it is about.
    pub problems: Vec<(String, Fault)>,
    /// What the user is told at every start of the connector.
    pub warnings: Vec<String>,
    /// Every difference from Debezium that a consumer or an operator could notice.
    pub differences: Vec<String>,
    /// The options that were translated with a stand-in for a missing variable or file.
    pub incomplete_options: BTreeSet<String>,
    /// The offset of each key in `text`, and the option that the key came from.
    origins: Vec<(usize, String)>,
}

/// Translates a config. `source` is what messages call it.
///
/// With `hides_secrets`, each secret that the config spells out is replaced with a reference to a variable.
pub fn translate(
    config: &ConnectConfig,
    source: &str,
    environment: &Environment<'_>,
    hides_secrets: bool,
) -> Translation {
    let (mut config, mut warnings) = converters::inherit(config, environment.defaults);
    warnings.extend(release::remove_ignored_options(&mut config, environment.defaults));
    let mut reader = OptionReader::new(&config, source, environment, hides_secrets);
    for warning in warnings {
        reader.warn(&warning);
    }
    if reader.require("connector.class").is_some_and(|class| !is_connector_class(&class)) {
        let fix = format!("Outfall can replace only {CONNECTOR_CLASS}.");
        reader.refuse("connector.class", "is not Debezium's connector for Postgres", &fix);
    }
    strimzi::check_state(&mut reader);
    server::check_sink(&mut reader);
    release_checks::check_list_names(&mut reader);

    let mut file = SectionBuilder::default();
    if let Some(name) = reader.require("name") {
        file.set_literal("name", &name, "name");
    }
    file.add_section("postgres", postgres::section(&mut reader));
    file.add_section("kafka", kafka::section(&mut reader));
    file.add_section("types", converters::types_section(&mut reader));
    let converters = Converters::read(&mut reader);
    if let Some(registry) = converters.registry_section(&mut reader) {
        file.add_section("registry", registry);
    }
    let common = CommonKeys::read(&mut reader, &converters);
    let chain = transforms::read(&mut reader);
    side_topics::add_sections(&mut reader, &common, &chain, &mut file);
    sources::add_sections(&mut reader, &common, &chain, &mut file);

    let RenderedFile { text, origins } = file.render();
    let Findings { problems, warnings, differences, incomplete_options } = reader.finish();
    Translation { text, problems, warnings, differences, incomplete_options, origins }
}

/// Translates a config and parses the result. `source` is what messages call the config.
pub fn load(config: &ConnectConfig, source: &str, environment: &Environment<'_>) -> Loaded {
    let Translation { text, problems, warnings, origins, .. } = translate(config, source, environment, false);
    if !problems.is_empty() {
        let (options, problems) = problems.into_iter().unzip();
        return Loaded { file: source.to_owned(), connector: None, problems, problem_options: options };
    }
    let named = Vec::from_iter(origins.iter().map(|(offset, key)| (*offset, name_in_file(config, key))));
    let mut loaded = connector_file::parse_translated(&text, source, &named, environment);
    for option in &mut loaded.problem_options {
        if let Some(index) = named.iter().position(|(_, name)| name == option) {
            option.clone_from(&origins[index].1);
        }
    }
    if let Some(connector) = &mut loaded.connector {
        connector.translation_warnings = warnings;
        connector.option_names = option_names(&text, &named);
        connector.masked_options = config
            .iter()
            .map(|(key, value)| (without_salt(key).to_owned(), mask_secret(key, value)))
            .collect();
    }
    loaded
}

/// Returns the option that each key of the translated file came from. A key is left out if that differs between sections.
fn option_names(text: &str, origins: &[(usize, String)]) -> BTreeMap<String, String> {
    let mut options = BTreeMap::<&str, BTreeSet<&String>>::new();
    for (offset, option) in origins {
        options.entry(text[*offset..].split(' ').next().unwrap_or_default()).or_default().insert(option);
    }
    let is_clear = |(_, options): &(&str, BTreeSet<&String>)| options.len() == 1;
    options
        .into_iter()
        .filter(is_clear)
        .filter_map(|(key, options)| Some((key.to_owned(), options.first()?.to_string())))
        .collect()
}
