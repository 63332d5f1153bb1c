//! Parses the `[registry]` and `[[contract]]` sections of a connector file, and loads the files that they name.
//!
//! As elsewhere in a connector file, parsing continues after a problem, so that all problems are shown together.
//! A function that returns `None` has normally reported one.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use outfall_contract::readers::Reader;
use outfall_contract::{Contract, Contracts, Format, Level, Schema};
use outfall_core::capture::derived::{IdForm, IdKind, IdPlace};
use outfall_core::capture::{self, OutboxConfig};
use outfall_core::fault::Reason;
use outfall_core::text::quoted;

use super::declarations::{self, Declaration};
use super::schema_files;
use crate::config::section::{Document, Field, Section};
use crate::config::{MISSING_SECRET, files};
use crate::registry;
use crate::support::credentials::ReloadingSecret;
use crate::support::urls::{is_http_url, split_urls};

/// A declared topic that is within this many edits of a contract's topic is taken for a misspelling of it.
const MAX_TYPO_DISTANCE: usize = 2;

/// How a contract's subject is named. These are Confluent's three subject name strategies.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SubjectStrategy {
    Topic,
    Record,
    TopicRecord,
}

const SUBJECT_STRATEGIES: [(&str, SubjectStrategy); 3] = [
    ("topic", SubjectStrategy::Topic),
    ("record", SubjectStrategy::Record),
    ("topic-record", SubjectStrategy::TopicRecord),
];

/// Parses `[registry]`.
pub fn registry(mut section: Section<'_>, document: &Document<'_>) -> registry::Settings {
    let urls =
        section.require("url", "url = \"http://registry:8081\"").and_then(|field| registry_urls(&field));
    let user = section.get("user");
    let password = section.get("password");
    let login = section.get("login");
    let token = section.get("token");
    let ca = section.get("ca");
    let certificate = section.get("certificate");
    let key = section.get("key");
    let key_password = section.get("key_password");

    require_together(("user", &user), ("password", &password));
    require_together(("certificate", &certificate), ("key", &key));
    let ways = [("user", &user), ("login", &login), ("token", &token)];
    let chosen = Vec::from_iter(ways.into_iter().filter_map(|(name, field)| Some((name, field.as_ref()?))));
    if let [(first, _), (_, second), ..] = chosen[..] {
        second.report(&format!("and `{first}` are both set"), "Remove one.");
    }
    if urls.iter().flatten().any(|url| url.to_ascii_lowercase().starts_with("http:")) {
        for field in ca.iter().chain(&certificate) {
            field.report("has no effect, since `registry.url` is not https", "Use https there.");
        }
    }

    let path = |field: Field<'_>| Some(document.environment.folder.join(field.text()?));
    let headers = section.get("headers").map(|field| field.leaves()).unwrap_or_default();
    let id_form = read_id_form(&mut section, urls.as_deref().unwrap_or_default());
    let settings = registry::Settings {
        urls: urls.unwrap_or_default(),
        may_register: section.get("register").and_then(|field| field.boolean()).unwrap_or(true),
        id_form,
        basic_auth: user
            .and_then(|field| field.text())
            .zip(password.and_then(|field| field.reloading_scalar())),
        login: login.and_then(|field| read_login(&field)),
        token: token.and_then(|field| field.reloading_scalar()),
        headers: headers.into_iter().filter_map(|(name, field)| Some((name, field.text()?))).collect(),
        ca: ca.and_then(path),
        client_certificate: certificate.and_then(path).zip(key.and_then(path)),
        key_password: key_password.and_then(|field| field.reloading_scalar()),
    };
    section.finish();
    settings
}

fn read_login(field: &Field<'_>) -> Option<ReloadingSecret> {
    let login = field.reloading_scalar()?;
    if login.initial().contains(':') || login.initial().contains(MISSING_SECRET) {
        return Some(login);
    }
    field.refuse("has no password", "Write the login as user:password.")
}

/// Reads `ids` and `id_place`.
fn read_id_form(section: &mut Section<'_>, urls: &[String]) -> IdForm {
    let mut form = IdForm::default();
    if let Some(field) = section.get("ids") {
        form.kind = field.choice(&IdKind::NAMES).unwrap_or_default();
        let is_apicurio =
            |url: &String| url.contains(registry::APICURIO_PATH) || url.contains(MISSING_SECRET);
        if form.kind != IdKind::Confluent && !urls.iter().all(is_apicurio) {
            let fix = "Write that URL like http://registry:8080/apis/ccompat.";
            field.report("names Apicurio's ids, but `registry.url` is not Apicurio's", fix);
        }
    }
    if let Some(field) = section.get("id_place") {
        form.place = field.choice(&IdPlace::NAMES).unwrap_or_default();
        if form.place != IdPlace::Prefix && form.kind == IdKind::Confluent {
            let fix =
                "Set `ids` to \"apicurio-global\" or \"apicurio-content\", whichever the consumers expect.";
            field.report("is a place that only Apicurio's ids can have", fix);
        }
    }
    form
}

fn registry_urls(field: &Field<'_>) -> Option<Vec<String>> {
    let urls = split_urls(&field.list()?.join(","));
    // A URL that needs an unset variable cannot be checked.
    if urls.iter().all(|url| url.contains(MISSING_SECRET) || is_plain_http_url(url)) {
        return Some(urls);
    }
    let fix = "Write it like http://registry:8081. Put credentials in `user` and `password`, or in `token`.";
    field.refuse("is not a plain URL", fix)
}

/// Whether this is an HTTP or HTTPS URL with no credentials, query or fragment.
fn is_plain_http_url(url: &str) -> bool {
    is_http_url(url) && !url.contains(['@', '?', '#'])
}

/// Reports a problem if only one of two keys is set. Each argument is a key's name and its field.
fn require_together(first: (&str, &Option<Field<'_>>), second: (&str, &Option<Field<'_>>)) {
    let report =
        |field: &Field<'_>, missing: &str| field.report(&format!("needs `{missing}` beside it"), "Add that.");
    match (first, second) {
        ((_, Some(field)), (missing, None)) => report(field, missing),
        ((missing, None), (_, Some(field))) => report(field, missing),
        _ => {}
    }
}

/// The result of parsing every `[[contract]]`.
#[derive(Default)]
pub struct ParsedContracts {
    pub contracts: Contracts,
    /// Each schema file and each folder of declarations that was asked for, whether it exists or not.
    pub paths: BTreeSet<PathBuf>,
    /// How many of the problems are schemas that cannot be used. Each affects only its own contract.
    pub unusable_schemas: usize,
}

/// Parses every `[[contract]]`. If a contract has an event type, this makes the type column of its outboxes
/// required.
pub fn contracts<'a>(
    field: &Field<'a>,
    document: &'a Document<'a>,
    outboxes: &'a mut [OutboxConfig],
    has_registry: bool,
) -> ParsedContracts {
    let earlier_problems = document.problems.borrow().len();
    let mut parser = ContractParser {
        document,
        outboxes,
        has_registry,
        declarations: BTreeMap::new(),
        contracts: Vec::new(),
        paths: RefCell::default(),
        unusable_schemas: 0,
    };
    for item in field.items() {
        let Some(contract) = item.section().and_then(|section| parser.parse_contract(section)) else {
            continue;
        };
        match parser.find_conflict(&contract) {
            Some(Conflict { cause, fix }) => item.report(&cause, fix),
            None => parser.contracts.push(contract),
        }
    }
    parser.report_unused_declaration(field);
    for (_, problem) in &mut document.problems.borrow_mut()[earlier_problems..] {
        problem.reason = Reason::InvalidContract;
    }
    ParsedContracts {
        contracts: Contracts(parser.contracts.into()),
        paths: parser.paths.take(),
        unusable_schemas: parser.unusable_schemas,
    }
}

struct ContractParser<'a> {
    document: &'a Document<'a>,
    outboxes: &'a mut [OutboxConfig],
    has_registry: bool,
    /// The declarations in each folder. A folder is loaded once, so its problems are reported once, even if
    /// several contracts share it.
    declarations: BTreeMap<PathBuf, Vec<Declaration>>,
    /// The contracts that have been accepted so far.
    contracts: Vec<Contract>,
    paths: RefCell<BTreeSet<PathBuf>>,
    unusable_schemas: usize,
}

/// Why a contract cannot be used together with an earlier one.
struct Conflict {
    cause: String,
    fix: &'static str,
}

impl ContractParser<'_> {
    fn parse_contract(&mut self, mut section: Section<'_>) -> Option<Contract> {
        let topic_field = section.require("topic", "topic = \"outbox.event.account\"");
        let schema_field = section.require("schema", "schema = \"schemas/withdrawn.avsc\"");
        let event_type = section.get("type").and_then(|field| field.text());
        let message = section.get("message").and_then(|field| field.text());
        let subject_name = section.get("subject_name").and_then(|field| field.text());
        let strategy = section.get("subject").and_then(|field| field.choice(&SUBJECT_STRATEGIES));
        let level = section.get("compatibility").and_then(|field| parse_level(&field));
        let readers_folder = section.get("readers").and_then(|field| self.load_declarations(&field));
        let unchecked_types = section.list("unchecked_types").unwrap_or_default();
        section.finish();

        let topic = topic_field.and_then(|field| self.parse_topic(&field, event_type.is_some()));
        let schema_field = schema_field?;
        let schema_file = self.document.environment.folder.join(schema_field.text()?);
        let schema = self.load_schema(&schema_field, &schema_file, message.as_deref())?;
        // A bad topic only ends the parsing here, so that a problem with the schema is reported too.
        let topic = topic?;

        let subject = if self.has_registry {
            let subject =
                subject_name.or_else(|| derive_subject(strategy, &topic, event_type.as_deref(), &schema));
            if subject.is_none() {
                let cause = "has no record name or title from which to name its subject";
                return schema_field.refuse(cause, "Give it one, or set `subject_name`.");
            }
            subject
        } else if schema.format() == Format::Json {
            None
        } else {
            return schema_field
                .refuse("is of a format that needs a registry", "Add [registry] with its `url`.");
        };
        let readers = match readers_folder {
            Some(folder) => readers_of(&self.declarations[&folder], &topic, event_type.as_deref()),
            None => Vec::new(),
        };
        Some(Contract {
            topic,
            event_type,
            schema: schema.into(),
            schema_file,
            subject,
            level,
            readers,
            unchecked_types,
            registration: None,
        })
    }

    /// Parses a contract's `topic`. An outbox must be able to publish to it, or the contract would check nothing.
    fn parse_topic(&mut self, field: &Field<'_>, has_event_type: bool) -> Option<String> {
        let topic = field.text()?;
        let mut has_outbox = false;
        for outbox in self.outboxes.iter_mut().filter(|outbox| outbox.topic_template().matches(&topic)) {
            has_outbox = true;
            if let Some(type_column) = &mut outbox.event_type {
                type_column.required |= has_event_type;
            }
            let lacks_type_column = has_event_type && outbox.event_type.is_none();
            let is_changed = outbox.transforms.changes_records() || outbox.messages.copy.is_some();
            if outbox.layout.payload != capture::Format::Raw || is_changed || lacks_type_column {
                return field.refuse(
                    "is a topic of an outbox that has a `payload_format`, `transforms` or `type = false`",
                    "A contract needs the payload and the type as they are stored. Remove those keys.",
                );
            }
        }
        if !has_outbox || capture::check_topic_name(topic.as_bytes()).is_err() {
            let cause = "is not a topic that an [[outbox]] of this file can publish to";
            return field.refuse(cause, "Give the full name of one topic.");
        }
        Some(topic)
    }

    fn load_schema(&mut self, field: &Field<'_>, path: &Path, message: Option<&str>) -> Option<Schema> {
        let record_path = |path: &Path, text| {
            self.paths.borrow_mut().insert(path.to_owned());
            text
        };
        match schema_files::load_schema_with(path, message, &record_path) {
            Ok(schema) => Some(schema),
            Err(why) => {
                self.unusable_schemas += 1;
                let cause = format!(
                    "the schema {} cannot be used: {why}",
                    quoted(path.as_os_str().as_encoded_bytes())
                );
                field.report_without_key(
                    &cause,
                    "Correct it. A relative path starts at the connector file's folder.",
                );
                None
            }
        }
    }

    /// Loads the folder that `readers` names, unless it is loaded already. Returns the folder's path.
    fn load_declarations(&mut self, field: &Field<'_>) -> Option<PathBuf> {
        let folder = self.document.environment.folder.join(field.text()?);
        self.paths.get_mut().insert(folder.clone());
        if !self.declarations.contains_key(&folder) {
            let files = match files::toml_files(&folder) {
                Ok(files) => files,
                Err(why) => return field.refuse(&why, "Name a folder of readers' declarations."),
            };
            let mut problems = Vec::new();
            self.declarations.insert(folder.clone(), declarations::load(&files, &mut problems));
            // Problems are sorted by their offset in the connector file. These are in other files, so they go last.
            self.document.problems.borrow_mut().extend(problems.into_iter().map(|fault| (usize::MAX, fault)));
        }
        Some(folder)
    }

    fn find_conflict(&self, new: &Contract) -> Option<Conflict> {
        for earlier in &self.contracts {
            if earlier.covers_same_events(new) {
                return Some(Conflict { cause: format!("is the second for {new}"), fix: "Remove one." });
            }
            if let Some(subject) = &new.subject
                && earlier.subject == new.subject
                && (earlier.schema.documents != new.schema.documents || earlier.level != new.level)
            {
                let cause = format!(
                    "has the subject {} of the one for {earlier}, with another schema or level",
                    quoted(subject)
                );
                return Some(Conflict { cause, fix: "Give its record another name, or set `subject_name`." });
            }
        }
        None
    }

    /// Reports the first declaration that matches no contract, because its reader would not be protected.
    fn report_unused_declaration(&self, field: &Field<'_>) {
        // After another problem, the declaration's contract may simply have failed to load.
        if !self.document.problems.borrow().is_empty() {
            return;
        }
        let mut declarations = self.declarations.values().flatten();
        if let Some(unused) = declarations.find(|declaration| self.is_unused_by_mistake(declaration)) {
            let cause = format!(
                "has none with the `topic` and `type` of {}, so that reader would be ignored",
                unused.reader.file
            );
            field.report(&cause, "Correct the declaration, or move it out of the folder.");
        }
    }

    fn is_unused_by_mistake(&self, declaration: &Declaration) -> bool {
        let mut readers = self.contracts.iter().flat_map(|contract| &contract.readers);
        if readers.any(|reader| reader.file == declaration.reader.file) {
            return false;
        }
        // Connectors can share a folder, so a topic that is unlike any of ours may belong to another connector.
        declaration.topic.as_ref().is_none_or(|topic| {
            self.contracts
                .iter()
                .any(|contract| strsim::levenshtein(&contract.topic, topic) <= MAX_TYPO_DISTANCE)
        })
    }
}

fn parse_level(field: &Field<'_>) -> Option<Level> {
    Level::parse(&field.text()?).or_else(|| {
        field.refuse("is not a compatibility level", &format!("Write one of {}.", Level::NAMES.join(", ")))
    })
}

fn readers_of(declarations: &[Declaration], topic: &str, event_type: Option<&str>) -> Vec<Reader> {
    let matching = declarations.iter().filter(|declaration| declaration.applies_to(topic, event_type));
    matching.map(|declaration| declaration.reader.clone()).collect()
}

/// Names a contract's subject. Returns `None` if the strategy needs a record name, and the contract has neither
/// that nor an event type.
fn derive_subject(
    strategy: Option<SubjectStrategy>,
    topic: &str,
    event_type: Option<&str>,
    schema: &Schema,
) -> Option<String> {
    // Event types that share a topic each need their own subject, so that each has its own versions.
    let default = if event_type.is_some() { SubjectStrategy::TopicRecord } else { SubjectStrategy::Topic };
    let record = schema.record_name().or(event_type);
    match strategy.unwrap_or(default) {
        SubjectStrategy::Topic => Some(format!("{topic}-value")),
        SubjectStrategy::Record => record.map(str::to_owned),
        SubjectStrategy::TopicRecord => Some(format!("{topic}-{}", record?)),
    }
}
