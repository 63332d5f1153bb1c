//! Reads a running connector's contracts again, and notices when their files change.
//!
//! Only the `[[contract]]` sections of the connector file are read. They are checked against the outboxes and the
//! registry that the connector runs with, whatever the rest of the file says by now.
//!
//! A change is noticed by the files' contents, and not by their times. The paths are kept as they were written, so
//! a symbolic link that is pointed elsewhere, as in a Kubernetes ConfigMap, counts as a change too.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::time::Duration;

use outfall_contract::Contracts;
use outfall_core::capture::OutboxConfig;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use toml::de::DeTable;

use super::config::{self, ParsedContracts};
use crate::config::section::{Document, Section};
use crate::config::{Environment, files};
use crate::registry;
use crate::support::files::{read_bytes, read_text};

/// Files count as saved once they have stayed the same for this long. A file that is half written can be a valid
/// schema, and a change can span several files.
const SETTLE_TIME: Duration = Duration::from_millis(200);
const MAX_SETTLE_TRIES: usize = 10;

/// Where a connector's contracts come from, and the settings that they are checked against.
#[derive(Debug, Default)]
pub struct ContractSource {
    /// The connector file.
    pub file: PathBuf,
    /// What a suggested command needs besides the file.
    pub command_flags: String,
    pub outboxes: Vec<OutboxConfig>,
    pub registry: Option<registry::Settings>,
}

/// The contracts as their files have them.
pub struct Reread {
    /// The contracts that can be used. There are none if a problem may affect all of them.
    pub contracts: Contracts,
    pub problems: Vec<Fault>,
    pub files: Fingerprint,
}

/// Some files and folders, and a hash of what they held.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint {
    paths: BTreeSet<PathBuf>,
    hash: u64,
}

impl Fingerprint {
    fn of(paths: BTreeSet<PathBuf>) -> Fingerprint {
        Fingerprint { hash: hash_contents(&paths), paths }
    }

    pub fn has_changed(&self) -> bool {
        hash_contents(&self.paths) != self.hash
    }
}

fn hash_contents(paths: &BTreeSet<PathBuf>) -> u64 {
    let mut hasher = DefaultHasher::new();
    for path in paths {
        // For a path that is not a folder, the list has only that path.
        for file in files::toml_files(path).unwrap_or_default() {
            let contents = file.is_file().then(|| read_bytes(&file));
            (&file, contents).hash(&mut hasher);
        }
    }
    hasher.finish()
}

impl ContractSource {
    /// Reads the contracts. If their files differ from `known`, this blocks until the files have stopped changing.
    /// `loaded` is the result for a connector file that came through a pipe, which cannot be read twice.
    pub fn read(&self, known: &Fingerprint, loaded: &Contracts) -> Reread {
        if known.paths.is_empty() && !self.file.is_file() {
            return Reread {
                contracts: loaded.clone(),
                problems: Vec::new(),
                files: Fingerprint::of(BTreeSet::new()),
            };
        }
        let mut before = known.clone();
        let mut tries = 0;
        loop {
            let mut reread = self.read_once();
            tries += 1;
            if reread.files == before {
                return reread;
            }
            if tries == MAX_SETTLE_TRIES {
                let cause = "the files of the contracts keep changing";
                reread.problems = vec![Fault::new(Code::File, cause, "Stop the program that writes them.")];
                return Reread { contracts: Contracts::default(), ..reread };
            }
            before = reread.files;
            // The first start does not wait, as the connector has only just loaded these files without a problem.
            if !known.paths.is_empty() {
                std::thread::sleep(SETTLE_TIME);
            }
        }
    }

    fn read_once(&self) -> Reread {
        let (mut parsed, problems) = self.parse().unwrap_or_else(|why| {
            let cause = format!("{} {why}", self.file_name());
            (ParsedContracts::default(), vec![Fault::new(Code::File, cause, "Correct the file.")])
        });
        parsed.paths.insert(self.file.clone());
        let is_usable = problems.len() == parsed.unusable_schemas;
        let contracts = if is_usable { parsed.contracts } else { Contracts::default() };
        Reread { contracts, problems, files: Fingerprint::of(parsed.paths) }
    }

    /// The error completes a sentence that starts with the connector file's name.
    fn parse(&self) -> Result<(ParsedContracts, Vec<Fault>), String> {
        let text = read_text(&self.file)?;
        let table = DeTable::parse(&text)
            .map_err(|error| format!("is not TOML: {}", printable(error.message().as_bytes())))?;
        let defaults = Default::default();
        let document = Document {
            file: &self.file_name(),
            text: &text,
            origins: &[],
            environment: &Environment::for_file(&self.file, &defaults),
            problems: Default::default(),
        };
        let mut outboxes = self.outboxes.clone();
        let sections = Section::new(&document, String::new(), 0, table.get_ref()).get("contract");
        let parsed = sections
            .map(|field| config::contracts(&field, &document, &mut outboxes, self.registry.is_some()));
        let problems = document.problems.take().into_iter().map(|(_, fault)| fault).collect();
        Ok((parsed.unwrap_or_default(), problems))
    }

    /// Makes the commands in the fault's fix ready to run.
    pub fn complete_fix(&self, fault: Fault) -> Fault {
        fault.for_command_line(&self.file_name(), &self.command_flags)
    }

    /// What messages call the connector file.
    fn file_name(&self) -> String {
        printable(self.file.as_os_str().as_encoded_bytes())
    }
}
