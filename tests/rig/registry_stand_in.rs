//! Stands in for Confluent's schema registry and for Karapace, neither of which the tests can fetch.
//!
//! It has the routes that Outfall uses, and each behaviour names the source file that it follows. The Java files
//! are in confluentinc/schema-registry, and `controller.py` is `src/karapace/api/controller.py` in
//! Aiven-Open/karapace. JSON Schemas are loaded by the real libraries that Confluent uses.
//!
//! It does not parse Avro or Protobuf, and it finds every change compatible unless a test says otherwise.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, ChildStdout, Stdio};
use std::sync::{Arc, LazyLock, Mutex};

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::aws::serve_http;
use super::machine::servers;

#[derive(Clone, Copy, PartialEq)]
pub enum Product {
    Confluent,
    Karapace,
}

pub struct RegistryStandIn {
    pub url: String,
    state: Arc<Mutex<State>>,
}

struct State {
    product: Product,
    /// Every version of every subject, in the order of their registration.
    versions: Vec<Version>,
    levels: BTreeMap<String, Value>,
    aliases: BTreeMap<String, String>,
    refuses_changes: bool,
}

struct Version {
    /// The subject, with its context.
    subject: String,
    number: u64,
    id: u64,
    /// The `schema`, `schemaType` and `references`.
    content: Value,
    is_soft_deleted: bool,
}

/// A failure is an error code, which starts with the HTTP status, and a message.
type Answer<T = Value> = Result<T, (u32, String)>;

impl RegistryStandIn {
    pub fn start(product: Product) -> RegistryStandIn {
        let state = Arc::new(Mutex::new(State {
            product,
            versions: Vec::new(),
            levels: BTreeMap::new(),
            aliases: BTreeMap::new(),
            refuses_changes: false,
        }));
        let served = state.clone();
        let url = serve_http(move |request| match served.lock().unwrap().answer(request) {
            Ok(reply) => (200, reply.to_string()),
            Err((code, message)) => {
                let status = if code == 44302 { 422 } else { code / 100 };
                (status as u16, json!({ "error_code": code, "message": message }).to_string())
            }
        });
        RegistryStandIn { url: url.trim_end_matches('/').into(), state }
    }

    /// Registers a request body as another client would, and returns its id or the registry's message.
    pub fn register(&self, subject: &str, body: Value) -> Result<u32, String> {
        let reply = self.state.lock().unwrap().register(subject, &body).map_err(|(_, message)| message)?;
        Ok(reply["id"].as_u64().unwrap() as u32)
    }

    /// The subject of each version, in the order of their registration.
    pub fn subjects(&self) -> Vec<String> {
        self.state.lock().unwrap().versions.iter().map(|version| version.subject.clone()).collect()
    }

    /// Whether any subject has a level or a version.
    pub fn was_changed(&self) -> bool {
        let state = self.state.lock().unwrap();
        !state.versions.is_empty() || !state.levels.is_empty()
    }

    pub fn soft_delete(&self, subject: &str) {
        for version in &mut self.state.lock().unwrap().versions {
            version.is_soft_deleted |= version.subject == subject;
        }
    }

    pub fn delete_permanently(&self, subject: &str) {
        self.state.lock().unwrap().versions.retain(|version| version.subject != subject);
    }

    pub fn set_alias(&self, alias: &str, subject: &str) {
        self.state.lock().unwrap().aliases.insert(alias.into(), subject.into());
    }

    /// From now on, the registry finds each new version of a subject incompatible.
    pub fn refuse_changes(&self) {
        self.state.lock().unwrap().refuses_changes = true;
    }
}

impl State {
    fn answer(&mut self, request: &str) -> Answer {
        let (head, body) = request.split_once("\r\n\r\n").unwrap();
        let body: Value = serde_json::from_str(body).unwrap_or_default();
        let words: Vec<_> = head.split(' ').collect();
        let (path, query) = words[1].split_once('?').unwrap_or((words[1], ""));
        let decode = |text: &str| percent_decode_str(text).decode_utf8().unwrap().into_owned();
        let query: BTreeMap<_, _> = query.split('&').filter_map(|pair| pair.split_once('=')).collect();
        let is_set = |flag: &str| query.get(flag).is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let segments: Vec<_> = path.split('/').skip(1).map(decode).collect();
        let segments: Vec<_> = segments.iter().map(String::as_str).collect();

        // ContextFilter.java: a context in the URL goes in front of each subject that has none. `/config` then
        // means the settings of that context.
        let (url_context, route) = match &segments[..] {
            ["contexts", name, route @ ..] => (format!(":{name}:"), route),
            route => (String::new(), route),
        };
        let qualify = |subject: &str| with_context(&url_context, subject);
        // AliasFilter.java: an alias is replaced after `/subjects/`, and in the query of `/schemas/ids/`.
        let aliases = self.aliases.clone();
        let resolve = |subject: &str| aliases.get(&qualify(subject)).cloned().unwrap_or(qualify(subject));

        match (words[0], route) {
            ("GET", ["config"]) => self.level(&url_context, is_set("defaultToGlobal")),
            ("GET", ["config", subject]) => self.level(&qualify(subject), is_set("defaultToGlobal")),
            ("PUT", ["config", subject]) => {
                self.levels.insert(qualify(subject), body["compatibility"].clone());
                Ok(body)
            }
            ("GET", ["subjects", subject, "versions"]) => self.list_versions(&resolve(subject)),
            ("GET", ["subjects", subject, "versions", number]) => {
                let find = |subject: &str| self.version(subject, number.parse().unwrap(), is_set("deleted"));
                // KafkaSchemaRegistry.java, `getUsingContexts`.
                let found = self.search_order(&resolve(subject)).iter().find_map(|subject| find(subject));
                found.map(Version::to_json).ok_or_else(|| not_found(40402))
            }
            ("GET", ["schemas", "ids", id]) => {
                self.find_by_id(id.parse().unwrap(), &resolve(&decode(query.get("subject").unwrap_or(&""))))
            }
            ("POST", ["subjects", subject]) => self.look_up(&resolve(subject), &body),
            ("POST", ["subjects", subject, "versions"]) => self.register(&resolve(subject), &body),
            ("POST", ["compatibility", "subjects", subject, "versions", number]) => {
                self.test_compatibility(&resolve(subject), number.parse().unwrap(), &body)
            }
            _ => Err(not_found(40400)),
        }
    }

    /// ConfigResource.java: without `defaultToGlobal`, a subject or a context must have a level of its own.
    fn level(&self, subject: &str, default_to_global: bool) -> Answer {
        match self.levels.get(subject) {
            Some(level) => Ok(json!({ "compatibilityLevel": level })),
            None if subject.is_empty() || default_to_global => {
                Ok(json!({ "compatibilityLevel": "BACKWARD" }))
            }
            None => Err(not_found(40408)),
        }
    }

    fn live_versions<'a>(&'a self, subject: &'a str) -> impl Iterator<Item = &'a Version> {
        self.versions.iter().filter(move |version| version.subject == subject && !version.is_soft_deleted)
    }

    /// KafkaSchemaRegistry.java, `getAllVersions`: this never searches other contexts.
    fn list_versions(&self, subject: &str) -> Answer {
        let numbers: Vec<_> = self.live_versions(subject).map(|version| version.number).collect();
        if numbers.is_empty() { Err(not_found(40401)) } else { Ok(json!(numbers)) }
    }

    /// KafkaSchemaRegistry.java, `get`: a soft-deleted version is found only on request.
    fn version(&self, subject: &str, number: u64, with_deleted: bool) -> Option<&Version> {
        self.versions.iter().find(|version| {
            version.subject == subject
                && version.number == number
                && (with_deleted || !version.is_soft_deleted)
        })
    }

    /// The subject itself. If it names no context, the subjects of the same name in all other contexts follow.
    fn search_order(&self, subject: &str) -> Vec<String> {
        let mut subjects = vec![subject.to_owned()];
        if context_of(subject).is_empty() {
            let contexts: BTreeSet<_> =
                self.versions.iter().map(|version| context_of(&version.subject)).collect();
            subjects.extend(contexts.iter().map(|context| with_context(context, subject)));
        }
        subjects
    }

    /// KafkaSchemaRegistry.java, `getSchemaKeyUsingContexts`, and InMemoryCache.java, `schemaKeyById`. A subject
    /// with a context must have the id, but a context alone stands for all its subjects. Soft deletes do not matter.
    fn find_by_id(&self, id: u64, subject: &str) -> Answer {
        let with_id = || self.versions.iter().filter(|version| version.id == id);
        let in_subject = |subject: &String| with_id().find(|version| version.subject == *subject);
        let context = context_of(subject);
        let mut found = self.search_order(subject).iter().find_map(in_subject);
        if context.is_empty() || context == subject {
            found = found.or(with_id().find(|version| context_of(&version.subject) == context));
        }
        found.map(|version| version.content.clone()).ok_or_else(|| not_found(40403))
    }

    /// KafkaSchemaRegistry.java, `lookUpSchemaUnderSubjectUsingContexts`.
    fn look_up(&self, subject: &str, body: &Value) -> Answer {
        // controller.py, `subjects_schema_post`: Karapace looks for the subject before it reads the references.
        if self.product == Product::Karapace {
            self.list_versions(subject)?;
        }
        for subject in self.search_order(subject) {
            // The schema is parsed anew in each context. Only later versions of Confluent ignore a failure there.
            let content = self.parse(&subject, body)?;
            if let Some(version) = self.live_versions(&subject).find(|version| version.content == content) {
                return Ok(version.to_json());
            }
        }
        Err(not_found(40403))
    }

    /// InMemoryCache.java: each context has its own ids, and gives equal schemas the same one.
    fn register(&mut self, subject: &str, body: &Value) -> Answer {
        let content = self.parse(subject, body)?;
        if let Some(existing) = self.live_versions(subject).find(|version| version.content == content) {
            return Ok(json!({ "id": existing.id }));
        }
        if self.refuses_changes && self.live_versions(subject).next().is_some() {
            return Err((40901, "The schema is incompatible".into()));
        }
        let in_context = || self.versions.iter().filter(|it| context_of(&it.subject) == context_of(subject));
        let next_id = in_context().map(|version| version.id).max().unwrap_or(0) + 1;
        let id =
            in_context().find(|version| version.content == content).map_or(next_id, |version| version.id);
        let number = self.versions.iter().filter(|version| version.subject == subject).count() as u64 + 1;
        self.versions.push(Version { subject: subject.into(), number, id, content, is_soft_deleted: false });
        Ok(json!({ "id": id }))
    }

    /// CompatibilityResource.java looks for the version first. In controller.py, `compatibility_check` parses first.
    fn test_compatibility(&self, subject: &str, number: u64, body: &Value) -> Answer {
        if self.product == Product::Karapace {
            self.parse(subject, body)?;
        }
        self.version(subject, number, false).ok_or_else(|| not_found(40402))?;
        Ok(json!({ "is_compatible": self.parse(subject, body).is_ok() && !self.refuses_changes }))
    }

    /// Checks that a request's references can be resolved, and returns what the registry stores of it.
    fn parse(&self, subject: &str, body: &Value) -> Answer {
        let format = body["schemaType"].as_str().unwrap_or("AVRO");
        let references = body["references"].as_array().cloned().unwrap_or_default();
        // controller.py, `_validate_references`.
        if self.product == Product::Karapace && format == "JSON" && !references.is_empty() {
            return Err((44302, "Schema references are not supported for 'JSON' schema type".into()));
        }
        let content = json!({ "schema": body["schema"], "schemaType": format, "references": references });
        let mut files = BTreeMap::new();
        self.collect_files(subject, &content, &mut files)?;
        if format == "JSON" {
            load_json_schema(&body["schema"], &files)
                .map_err(|why| (42201, format!("Invalid schema: {why}")))?;
        }
        Ok(content)
    }

    /// AbstractSchemaProvider.java, `resolveReferences`: a reference without a context is in that of its parent. All
    /// references go into one table, in which the first of each name wins.
    fn collect_files(
        &self,
        parent: &str,
        content: &Value,
        files: &mut BTreeMap<String, Value>,
    ) -> Answer<()> {
        for reference in content["references"].as_array().unwrap() {
            let subject = with_context(context_of(parent), reference["subject"].as_str().unwrap());
            let imported = self
                .version(&subject, reference["version"].as_u64().unwrap(), false)
                .ok_or_else(|| (42201, format!("No schema reference found for subject {subject}")))?;
            let name = reference["name"].as_str().unwrap();
            if !files.contains_key(name) {
                files.insert(name.into(), imported.content["schema"].clone());
                self.collect_files(&subject, &imported.content, files)?;
            }
        }
        Ok(())
    }
}

impl Version {
    fn to_json(&self) -> Value {
        let mut reply = self.content.clone();
        reply["subject"] = json!(self.subject);
        reply["version"] = json!(self.number);
        reply["id"] = json!(self.id);
        reply
    }
}

fn not_found(code: u32) -> (u32, String) {
    (code, "Not found".into())
}

/// QualifiedSubject.java: the context of `:.staging:orders` is `:.staging:`. The default context is empty.
fn context_of(subject: &str) -> &str {
    if subject.starts_with(":.") { &subject[..=subject.rfind(':').unwrap()] } else { "" }
}

fn with_context(context: &str, subject: &str) -> String {
    if context_of(subject).is_empty() { format!("{context}{subject}") } else { subject.into() }
}

/// Loads a JSON Schema in `tests/peers/JsonLoaders.java`, which all tests share.
fn load_json_schema(schema: &Value, files: &BTreeMap<String, Value>) -> Result<(), String> {
    static LOADERS: LazyLock<Mutex<(ChildStdin, BufReader<ChildStdout>)>> = LazyLock::new(|| {
        let mut java = servers();
        java.args(["json-loaders", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/JsonLoaders.java")]);
        #[allow(clippy::zombie_processes, reason = "it runs until the test process ends")]
        let child = java.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Mutex::new((child.stdin.unwrap(), BufReader::new(child.stdout.unwrap())))
    });
    let (input, output) = &mut *LOADERS.lock().unwrap();
    writeln!(input, "{}", json!({ "schema": schema, "files": files })).unwrap();
    let answer = output.lines().next().expect("the loaders have stopped").unwrap();
    if answer == "ok" { Ok(()) } else { Err(answer) }
}
