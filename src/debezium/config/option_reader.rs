//! Reads the options of a Debezium config, resolves their references, and collects what the user must be told.
//!
//! The reader remembers which options were read, so that [`OptionReader::finish`] can deal with all the others.
//! No message shows a value, because a value could be a secret.

use std::collections::BTreeSet;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{closest_match, quoted};

use super::connect_config::ConnectConfig;
use super::options::{self, Treatment};
use super::server_names::{is_from_server, name_in_file};
use super::{older_spellings, providers, release};
use crate::config::references::{Interpolation, escape_references, verbatim};
use crate::config::{DebeziumRelease, Environment, MISSING_SECRET};

/// An unknown option gets a suggestion if a known one is at most this many edits away.
const MAX_TYPO_DISTANCE: usize = 3;

pub struct OptionReader<'a> {
    config: &'a ConnectConfig,
    /// What messages call the config.
    source: &'a str,
    pub environment: &'a Environment<'a>,
    /// The release of Debezium that the config is for, if that is known.
    pub release: Option<DebeziumRelease>,
    /// Whether a secret that the config spells out is replaced with a reference to a variable.
    hides_secrets: bool,
    read_keys: BTreeSet<String>,
    /// The options that the file refers to a variable or a file for, in place of having their values.
    referring_keys: BTreeSet<String>,
    findings: Findings,
}

/// What a translation has to tell the user.
#[derive(Default)]
pub struct Findings {
    /// Each problem, with the option that it is about.
    pub problems: Vec<(String, Fault)>,
    pub warnings: Vec<String>,
    pub differences: Vec<String>,
    /// The options that were translated with a stand-in for a missing variable or file.
    pub incomplete_options: BTreeSet<String>,
}

impl<'a> OptionReader<'a> {
    pub fn new(
        config: &'a ConnectConfig,
        source: &'a str,
        environment: &'a Environment<'a>,
        hides_secrets: bool,
    ) -> OptionReader<'a> {
        OptionReader {
            config,
            source,
            environment,
            release: release::of(config, environment.defaults),
            hides_secrets,
            read_keys: BTreeSet::new(),
            referring_keys: BTreeSet::new(),
            findings: Findings::default(),
        }
    }

    /// Records a problem, unless the option already has one. `cause` follows the option's name in the message.
    pub fn refuse(&mut self, key: &str, cause: &str, fix: &str) {
        if self.findings.problems.iter().all(|(option, _)| option != key) {
            let name = self.name_in_file(key);
            let (origin, advice) = self.worker_remarks(key);
            let cause = format!("{}: {}{origin} {cause}", self.source, quoted(name));
            let fault = Fault::new(Code::File, cause, format!("{fix}{advice}"));
            self.findings.problems.push((key.to_owned(), fault));
        }
    }

    /// If the worker's properties have the option too, returns what to add to its name, and to the fix.
    fn worker_remarks(&self, key: &str) -> (&'static str, &'static str) {
        match self.environment.defaults.converter_options.get(key) {
            Some(value) if value.expose() == self.raw(key) => (" (as in --connect-properties)", ""),
            Some(_) if !self.is_set(key) => (
                "",
                " A config that names its converter inherits none of the options in --connect-properties.",
            ),
            _ => ("", ""),
        }
    }

    pub fn has_problems(&self) -> bool {
        !self.findings.problems.is_empty()
    }

    /// Records a difference from Debezium that is also worth a warning at each start.
    pub fn warn(&mut self, text: &str) {
        push_once(&mut self.findings.warnings, text);
        self.note_difference(text);
    }

    /// Records a difference from Debezium, which `outfall migrate plan` lists.
    pub fn note_difference(&mut self, text: &str) {
        push_once(&mut self.findings.differences, text);
    }

    /// Returns whether the option is in the config, even with an empty value.
    pub fn is_present(&self, key: &str) -> bool {
        self.config.contains_key(key)
    }

    /// Returns whether the option has a value that is not empty.
    pub fn is_set(&self, key: &str) -> bool {
        !self.raw(key).trim().is_empty()
    }

    /// Returns whether the config is known to be for a release before `release`, whose defaults then apply.
    pub fn is_before(&self, release: DebeziumRelease) -> bool {
        self.release.is_some_and(|own| own < release)
    }

    pub fn is_from_debezium_server(&self) -> bool {
        is_from_server(self.config)
    }

    pub fn name_in_file(&self, key: &str) -> String {
        name_in_file(self.config, key)
    }

    pub fn was_read(&self, key: &str) -> bool {
        self.read_keys.contains(key)
    }

    /// Accepts an option that has no effect, so that it is not reported as unknown.
    pub fn ignore(&mut self, key: &str) {
        self.read_keys.insert(key.to_owned());
    }

    /// Takes several names of one option, and returns the first that is set, or else the first of all.
    pub fn first_set(&mut self, keys: &[String]) -> String {
        self.read_keys.extend(keys.iter().cloned());
        keys.iter().find(|key| self.is_set(key)).unwrap_or(&keys[0]).clone()
    }

    /// Returns the key under which the config has the option `prefix` + `name`, which may be its older name.
    pub fn key_in_use(&mut self, prefix: &str, name: &str) -> String {
        let keys: Vec<_> = older_spellings::all_names(name).map(|name| format!("{prefix}{name}")).collect();
        self.first_set(&keys)
    }

    /// Returns the keys that start with `prefix`, without that prefix.
    pub fn names_under(&self, prefix: &str) -> Vec<String> {
        self.config.keys().filter_map(|key| key.strip_prefix(prefix)).map(str::to_owned).collect()
    }

    /// Returns the value exactly as the config has it, or an empty string. This does not count as reading it.
    pub fn raw(&self, key: &str) -> &'a str {
        self.config.get(key).map_or("", String::as_str)
    }

    /// Returns the value with its references resolved and without the spaces around it, unless that is empty.
    pub fn get(&mut self, key: &str) -> Option<String> {
        let unresolved = self.get_unresolved(key)?;
        let text = self.resolve(key, &unresolved)?.trim().to_owned();
        if text.is_empty() { None } else { Some(text) }
    }

    /// Like [`OptionReader::get`], for an option whose default is listed in `options.rs`.
    pub fn get_or_default(&mut self, key: &str) -> String {
        self.get(key).unwrap_or_else(|| options::default_value(key).unwrap_or_default().to_owned())
    }

    pub fn require(&mut self, key: &str) -> Option<String> {
        let value = self.get(key);
        if value.is_none() {
            self.refuse(key, "is missing", "Set it.");
        }
        value
    }

    /// Returns the value as one of `choices`, in any letter case and any older spelling.
    ///
    /// The default is the one that `options.rs` lists. For an option that is not listed there, such as a
    /// transform's, it is the first choice.
    pub fn choice(&mut self, key: &str, choices: &[&'static str]) -> &'static str {
        self.optional_choice(key, choices).or_else(|| options::default_value(key)).unwrap_or(choices[0])
    }

    fn optional_choice(&mut self, key: &str, choices: &[&'static str]) -> Option<&'static str> {
        let value = self.get(key)?;
        let value = older_spellings::current_value(key, &value);
        let choice = choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(value));
        if choice.is_none() {
            let fix = format!("Use one of: {}.", choices.join(", "));
            self.refuse(key, "has a value that Outfall does not support", &fix);
        }
        choice
    }

    /// Refuses the option if it is set to anything but one of `supported`, which all mean the same to Outfall.
    pub fn allow_only(&mut self, key: &str, supported: &[&'static str]) {
        self.optional_choice(key, supported);
    }

    pub fn flag(&mut self, key: &str) -> Option<bool> {
        Some(self.optional_choice(key, &["true", "false"])? == "true")
    }

    /// Like [`OptionReader::flag`], for an option whose default is listed in `options.rs`.
    pub fn flag_or_default(&mut self, key: &str) -> bool {
        self.flag(key).unwrap_or_else(|| options::default_value(key) == Some("true"))
    }

    /// Splits the value at its commas. `\,` is a comma inside an item, which a pattern may need.
    pub fn list(&mut self, key: &str) -> Vec<String> {
        let text = self.get(key).unwrap_or_default().replace("\\,", "\0");
        text.split(',').map(|item| item.trim().replace('\0', ",")).filter(|item| !item.is_empty()).collect()
    }

    /// Refuses the option if its value, `path`, is a file that this config may not read.
    pub fn check_file_access(&mut self, key: &str, path: &str) {
        if let Err(error) = self.environment.check_file_access(path.as_ref()) {
            self.refuse(key, &error.cause, error.fix);
        }
    }

    /// Returns the value as it is to be written in the connector file.
    ///
    /// A value that is one reference stays a reference, so that the file neither shows it nor misses a later
    /// rotation. Any other value is resolved and passed through `escape`. `secret_variable` marks the value
    /// as a secret, and names the variable that replaces it if secrets are hidden.
    pub fn get_for_file(
        &mut self,
        key: &str,
        secret_variable: Option<&str>,
        escape: fn(&str) -> String,
    ) -> Option<String> {
        let unresolved = self.get_unresolved(key)?;
        let text = self.resolve(key, &unresolved)?;
        if providers::is_single_reference(self.raw(key)) {
            // The file's parser would reject a stand-in for the port.
            if !key.ends_with(".port") {
                self.referring_keys.insert(key.to_owned());
            }
            return Some(unresolved.trim().to_owned());
        }
        Some(match secret_variable {
            Some(variable) => self.secret_for_file(&escape(&text), variable),
            None => escape_references(&escape(text.trim())),
        })
    }

    /// Returns a secret as it is to be written in the connector file: hidden behind `variable`, or spelt out.
    pub fn secret_for_file(&self, secret: &str, variable: &str) -> String {
        if self.hides_secrets { format!("${{env:{variable}}}") } else { escape_references(secret) }
    }

    /// Rewrites `text`, which is all or part of the value of `key`, in the syntax of a connector file.
    pub fn rewrite_references(&mut self, key: &str, text: &str) -> Option<String> {
        let rewritten = providers::to_file_syntax(text, self.environment.defaults.secrets_folder());
        if rewritten.is_none() {
            self.refuse(
                key,
                "refers to a config provider that Outfall does not have",
                "Have your platform put that secret into a variable or a file, as the External Secrets Operator or the \
                 Secrets Store CSI driver does. Then write ${env:NAME} or ${directory:FOLDER:FILE} in its place.",
            );
        }
        rewritten
    }

    /// Returns the value in the syntax of a connector file, with its references still in it.
    pub fn get_unresolved(&mut self, key: &str) -> Option<String> {
        self.read_keys.insert(key.to_owned());
        if !self.is_set(key) {
            return None;
        }
        self.rewrite_references(key, self.raw(key))
    }

    fn resolve(&mut self, key: &str, unresolved: &str) -> Option<String> {
        match Interpolation::parse(unresolved, self.environment).map(|parsed| parsed.render(verbatim)) {
            Ok(Ok(text)) => {
                if text.contains(MISSING_SECRET) {
                    self.findings.incomplete_options.insert(key.to_owned());
                }
                return Some(text.replace(providers::DOLLAR_BEFORE_REFERENCE, "$"));
            }
            Ok(Err(cause)) if providers::has_kubernetes_reference(self.raw(key)) => {
                self.refuse(
                    key,
                    &cause,
                    "Mount the Secret or the ConfigMap there, or give --secrets-folder.",
                );
            }
            Ok(Err(cause)) => self.refuse(key, &cause, "Correct the reference."),
            Err(error) => self.refuse(key, &error.cause, error.fix),
        }
        None
    }

    /// Refuses or warns about the options that nobody read, and returns all findings.
    pub fn finish(mut self) -> Findings {
        for (key, value) in self.config {
            if self.read_keys.contains(key) || !self.is_set(key) {
                continue;
            }
            let Some(group) = options::find(key) else {
                self.warn_of_unknown_key(key);
                continue;
            };
            if options::is_default(key, value) {
                continue;
            }
            match group.treatment {
                Treatment::Refused => {
                    self.refuse(key, "would change the records, and is not supported", group.note);
                }
                Treatment::IgnoredWithWarning => {
                    self.warn(&format!("{} has no effect. {}", quoted(key), group.note))
                }
                Treatment::Same | Treatment::Different | Treatment::Ignored => {}
            }
        }
        self.findings.incomplete_options.retain(|key| !self.referring_keys.contains(key));
        self.findings
    }

    /// An unknown key is a warning but not a difference, because Kafka Connect ignores it too.
    fn warn_of_unknown_key(&mut self, key: &str) {
        let mut warning = format!(
            "the key {} is unknown, and is ignored as Kafka Connect ignores it.",
            quoted(self.name_in_file(key))
        );
        let known_keys = self.read_keys.iter().map(String::as_str).chain(options::names());
        if let Some(suggestion) = closest_match(key, known_keys)
            && strsim::levenshtein(&key.to_lowercase(), suggestion) <= MAX_TYPO_DISTANCE
        {
            warning += &format!(" Did you mean \"{suggestion}\"?");
        }
        self.findings.warnings.push(warning);
    }
}

fn push_once(texts: &mut Vec<String>, text: &str) {
    if !texts.iter().any(|known| known == text) {
        texts.push(text.to_owned());
    }
}
