//! The keys of `[registry]` and `[[contract]]`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use outfall_contract::{Contract, Contracts, Format, Level, Schema};
use outfall_core::capture::OutboxConfig;
use outfall_core::text::quoted;
use outfall_kit::http::split_urls;

use super::schema_files::{self, Declaration};
use crate::config::section::{Document, Field, Section};
use crate::config::{STAND_IN, files};
use crate::registry;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Strategy {
    Topic,
    Record,
    TopicRecord,
}

pub fn registry(mut section: Section<'_>, document: &Document<'_>) -> registry::Settings {
    let urls = section.require("url", "url = \"http://registry:8081\"").and_then(|field| {
        let urls = split_urls(&field.list()?.join(","));
        let is_url = |url: &String| {
            let is_web = |uri: ureq::http::Uri| matches!(uri.scheme_str(), Some("http" | "https"));
            url.contains(STAND_IN) || (url.parse().is_ok_and(is_web) && !url.contains(['@', '?', '#']))
        };
        let fix = "Write it like http://registry:8081. A login goes in `user` and `password`, or in `token`.";
        if urls.iter().all(is_url) { Some(urls) } else { field.refuse("is not a plain URL", fix) }
    });
    let path = |field: &Field<'_>| Some(document.environment.folder.join(field.text()?));
    let [user, password, token, ca, certificate, key, key_password] =
        ["user", "password", "token", "ca", "certificate", "key", "key_password"].map(|key| section.get(key));
    for (one, other, name) in [
        (&user, &password, "password"),
        (&password, &user, "user"),
        (&certificate, &key, "key"),
        (&key, &certificate, "certificate"),
    ] {
        one.iter()
            .filter(|_| other.is_none())
            .for_each(|field| field.report(&format!("needs `{name}` beside it"), "Add that."));
    }
    token
        .iter()
        .filter(|_| user.is_some())
        .for_each(|field| field.report("and `user` are both set", "Remove one."));
    let is_plain = urls.iter().flatten().any(|url| url.to_ascii_lowercase().starts_with("http:"));
    for field in ca.iter().chain(&certificate).filter(|_| is_plain) {
        field.report("has no effect, since `registry.url` is not https", "Use https there.");
    }
    let headers = section.get("headers").map(|field| field.leaves()).unwrap_or_default();
    let settings = registry::Settings {
        urls: urls.unwrap_or_default(),
        registers: section.get("register").and_then(|field| field.boolean()).unwrap_or(true),
        basic: user.and_then(|field| field.text()).zip(password.and_then(|field| field.live_scalar())),
        token: token.and_then(|field| field.live_scalar()),
        headers: headers.into_iter().filter_map(|(name, field)| Some((name, field.text()?))).collect(),
        ca: ca.as_ref().and_then(path),
        identity: certificate.as_ref().and_then(path).zip(key.as_ref().and_then(path)),
        key_password: key_password.and_then(|field| field.live_scalar()),
    };
    section.finish();
    settings
}

struct ContractReader<'a> {
    document: &'a Document<'a>,
    outboxes: &'a mut [OutboxConfig],
    has_registry: bool,
    /// By folder, so that a problem in one that is shared is told once.
    declarations: BTreeMap<PathBuf, Vec<Declaration>>,
    contracts: Vec<Contract>,
}

pub fn contracts<'a>(
    field: &Field<'a>,
    document: &'a Document<'a>,
    outboxes: &'a mut [OutboxConfig],
    has_registry: bool,
) -> Contracts {
    let mut reading = ContractReader {
        document,
        outboxes,
        has_registry,
        declarations: BTreeMap::new(),
        contracts: Vec::new(),
    };
    for item in field.items() {
        let contract = item.section().and_then(|section| reading.contract(section));
        let contract = contract.filter(|new| reading.is_apart(new, &item));
        reading.contracts.extend(contract);
    }
    let is_heard = |file: &String| {
        reading.contracts.iter().flat_map(|contract| &contract.readers).any(|reader| reader.file == *file)
    };
    for Declaration { reader, topic, .. } in
        reading.declarations.values().flatten().filter(|it| !is_heard(&it.reader.file))
    {
        // Another connector's topic may well be named in a folder that is shared.
        let is_near = |topic: &String| {
            reading.contracts.iter().any(|contract| strsim::levenshtein(&contract.topic, topic) <= 2)
        };
        if topic.as_ref().is_none_or(is_near) && document.problems.borrow().is_empty() {
            let cause = format!(
                "has none with the `topic` and `type` of {}, so that reader would not be heard",
                reader.file
            );
            field.report(&cause, "Correct the declaration, or move it out of the folder.");
        }
    }
    Contracts(reading.contracts.into())
}

impl ContractReader<'_> {
    fn contract(&mut self, mut section: Section<'_>) -> Option<Contract> {
        let topic = section.require("topic", "topic = \"outbox.event.account\"");
        let file = section.require("schema", "schema = \"schemas/withdrawn.avsc\"");
        let [event_type, message, subject_name] =
            ["type", "message", "subject_name"].map(|key| section.get(key).and_then(|field| field.text()));
        let strategies = [
            ("topic", Strategy::Topic),
            ("record", Strategy::Record),
            ("topic-record", Strategy::TopicRecord),
        ];
        let strategy = section.get("subject").and_then(|field| field.choice(&strategies));
        let level = section.get("compatibility").and_then(|field| {
            Level::parse(&field.text()?).or_else(|| {
                field.refuse("is no level", &format!("Write one of {}.", Level::NAMES.join(", ")))
            })
        });
        let readers = section.get("readers").and_then(|field| self.readers(&field));
        section.finish();
        let (topic, file) = (topic.and_then(|field| self.topic(&field, event_type.is_some())), file?);
        let path = self.document.environment.folder.join(file.text()?);
        let schema = schema_files::schema(&path, message.as_deref()).map_err(|why| {
            let cause =
                format!("the schema {} cannot be used: {why}", quoted(path.as_os_str().as_encoded_bytes()));
            file.report_plainly(&cause, "Correct it. A relative path starts at the connector file's folder.")
        });
        let (schema, topic) = (schema.ok()?, topic?);
        let subject = match (self.has_registry, subject_name) {
            (false, _) if schema.format() == Format::Json => None,
            (false, _) => {
                return file.refuse("is of a format that needs a registry", "Add [registry] with its `url`.");
            }
            (true, Some(name)) => Some(name),
            (true, None) => {
                Some(subject(strategy, &topic, event_type.as_deref(), &schema).or_else(|| {
                    file.refuse(
                        "has no record name or title to make its subject of",
                        "Give it one, or set `subject_name`.",
                    )
                })?)
            }
        };
        let is_its = |it: &&Declaration| {
            it.topic.as_ref().is_none_or(|wanted| *wanted == topic)
                && it.event_type.as_ref().zip(event_type.as_ref()).is_none_or(|(wanted, own)| wanted == own)
        };
        let declared = readers.iter().flat_map(|folder| &self.declarations[folder]);
        let readers = declared.filter(is_its).map(|it| it.reader.clone()).collect();
        Some(Contract { topic, event_type, schema, subject, level, readers, id: Default::default() })
    }

    /// A contract that no event could come under would hold nobody to anything.
    fn topic(&mut self, field: &Field<'_>, has_type: bool) -> Option<String> {
        let (topic, mut is_published) = (field.text()?, false);
        for outbox in self.outboxes.iter_mut().filter(|outbox| outbox.topics().matches(&topic)) {
            outbox.event_type.iter_mut().for_each(|column| column.required |= has_type);
            if outbox.layout.payload != outfall_core::capture::Format::Raw
                || (has_type && outbox.event_type.is_none())
            {
                return field.refuse(
                    "is a topic of an outbox that has a `payload_format`, or `type = false`",
                    "A contract needs the payload and the type as they are stored. Remove those keys.",
                );
            }
            is_published = outfall_core::capture::check_topic_name(topic.as_bytes()).is_ok();
        }
        if is_published {
            Some(topic)
        } else {
            field
                .refuse("is no topic that an [[outbox]] of this file can publish to", "Name one whole topic.")
        }
    }

    fn readers(&mut self, field: &Field<'_>) -> Option<PathBuf> {
        let path = self.document.environment.folder.join(field.text()?);
        if !self.declarations.contains_key(&path) {
            let files = files::toml_files(&path)
                .map_err(|why| field.report(&why, "Name a folder of readers' declarations."))
                .ok()?;
            let mut problems = Vec::new();
            self.declarations.insert(path.clone(), schema_files::declarations(&files, &mut problems));
            self.document.problems.borrow_mut().extend(problems.into_iter().map(|fault| (usize::MAX, fault)));
        }
        Some(path)
    }

    fn is_apart(&self, new: &Contract, item: &Field<'_>) -> bool {
        let clash = |old: &Contract| match &new.subject {
            _ if (&old.topic, &old.event_type) == (&new.topic, &new.event_type) => {
                Some((format!("is the second for {new}"), "Remove one."))
            }
            Some(subject)
                if old.subject == new.subject
                    && (old.schema.documents != new.schema.documents || old.level != new.level) =>
            {
                Some((
                    format!(
                        "has the subject {} of the one for {old}, with another schema or level",
                        quoted(subject)
                    ),
                    "Give its record another name, or set `subject_name`.",
                ))
            }
            _ => None,
        };
        self.contracts.iter().find_map(clash).map(|(cause, fix)| item.report(&cause, fix)).is_none()
    }
}

/// Event types that share a topic each need a history of their own.
fn subject(
    strategy: Option<Strategy>,
    topic: &str,
    event_type: Option<&str>,
    schema: &Schema,
) -> Option<String> {
    let record = schema.record_name().or(event_type);
    match strategy.unwrap_or(if event_type.is_some() { Strategy::TopicRecord } else { Strategy::Topic }) {
        Strategy::Topic => Some(format!("{topic}-value")),
        Strategy::Record => record.map(str::to_owned),
        Strategy::TopicRecord => Some(format!("{topic}-{}", record?)),
    }
}
