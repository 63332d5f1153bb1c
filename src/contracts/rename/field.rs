//! Finds the definition of the field that is being renamed, and tries edits of its file.
//!
//! The definition can be in a file that the schema refers to, and other schemas can use the same type, also in
//! several places. To find all of them, this module adds a marker field beside each definition of that name in turn,
//! in memory, and looks where the marker appears in each contract's schema.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use outfall_contract::edit::{self, Edit};
use outfall_contract::rename::{self, Rename};
use outfall_contract::{Contract, Contracts, Format, Schema, readers};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{printable, quoted};

use crate::contracts::arguments::{self, ContractSelection};
use crate::contracts::schema_files;

const MARKER: &str = "outfall_rename_marker";
const BY_HAND: &str = "Publish a new version of the event under a `type` of its own.";

/// The field's definition, and the contracts that use it.
pub struct RenamedField<'a> {
    /// The rename as the user has named it.
    pub rename: Rename,
    pub uses: Vec<FieldUse<'a>>,
    pub file: PathBuf,
    text: String,
    /// Which of the file's fields with that name it is.
    index: usize,
}

/// A contract, and the places at which its schema has the field.
pub struct FieldUse<'a> {
    pub contract: &'a Contract,
    pub places: Vec<Rename>,
}

/// The field's file after an edit.
pub struct EditedFile {
    pub text: String,
    /// The contracts that use the field, with their new schemas.
    pub contracts: Vec<Contract>,
}

/// Returns `None` if the rename is finished: the schema has the new name, and not the old one.
pub fn find<'a>(
    contracts: &'a Contracts,
    arguments: &arguments::Rename,
) -> Result<Option<RenamedField<'a>>, Fault> {
    let rename = parse_names(&arguments.old, &arguments.new)?;
    let selected =
        Vec::from_iter(contracts.0.iter().filter(|contract| is_selected(contract, &arguments.selection)));
    let with_old =
        Vec::from_iter(selected.iter().copied().filter(|contract| rename.has_old(&contract.schema)));
    let Some(first) = with_old.first() else {
        if selected.iter().any(|contract| rename.has_new(&contract.schema)) {
            return Ok(None);
        }
        let cause = format!("no contract that could be meant has the field {}", quoted(rename.old_path()));
        return Err(Fault::new(
            Code::NotFound,
            cause,
            "Give its whole path, as in /sum/amount. Check --topic and --type.",
        ));
    };
    if rename.is_in_oneof(&first.schema) {
        let cause =
            format!("{} is a member of a oneof, which this command cannot edit", quoted(rename.old_path()));
        return Err(Fault::new(Code::Contract, cause, BY_HAND));
    }
    let field = locate(contracts, first, rename)?;
    if let Some(other) =
        with_old.iter().find(|other| !field.uses.iter().any(|it| it.contract.covers_same_events(other)))
    {
        let cause = format!(
            "the contracts of {first} and of {other} each have a field {}",
            quoted(field.rename.old_path())
        );
        return Err(Fault::new(Code::File, cause, "Choose one with --type or --topic."));
    }
    Ok(Some(field))
}

/// `new` is a name, or a path that differs from `old` only in its last step.
fn parse_names(old: &str, new: &str) -> Result<Rename, Fault> {
    let split = |path: &str| {
        let pointer = readers::pointer(path);
        let (parent, name) = pointer.rsplit_once('/')?;
        Some((parent.to_owned(), name.replace("~1", "/").replace("~0", "~")))
    };
    match (split(old), split(new)) {
        (Some((parent, old)), Some((new_parent, new)))
            if old != new && (new_parent.is_empty() || new_parent == parent) =>
        {
            Ok(Rename { parent, old, new })
        }
        _ => Err(Fault::new(
            Code::File,
            "a rename needs two different names within the same record",
            "Give the field's path and then its new name, as in: /sum/importe cantidad",
        )),
    }
}

fn is_selected(contract: &Contract, selection: &ContractSelection) -> bool {
    selection.topic.as_ref().is_none_or(|topic| *topic == contract.topic)
        && (selection.event_type.is_none() || selection.event_type == contract.event_type)
}

/// Finds the definition that gives `contract` the field.
fn locate<'a>(
    contracts: &'a Contracts,
    contract: &Contract,
    rename: Rename,
) -> Result<RenamedField<'a>, Fault> {
    let marker = Rename { new: MARKER.into(), ..rename.clone() };
    for (file, text) in files_of(contract) {
        let candidates =
            edit::apply_to_each(contract.schema.format(), &text, &rename.old, Edit::AddCopy(MARKER));
        let is_meant =
            |marked: &String| load_with(contract, &file, marked).is_ok_and(|schema| marker.has_new(&schema));
        let Some(index) = candidates.iter().position(is_meant) else { continue };
        let mut uses = Vec::new();
        for contract in contracts.0.iter() {
            let marked = load_with(contract, &file, &candidates[index]).ok();
            let Some(parents) = marked.and_then(|schema| rename::parents_of(&schema, MARKER)) else {
                let cause = format!(
                    "in the schema of {contract}, the field is part of a recursive or very large type"
                );
                return Err(Fault::new(Code::Contract, cause, BY_HAND));
            };
            let places =
                Vec::from_iter(parents.into_iter().map(|parent| Rename { parent, ..rename.clone() }));
            if !places.is_empty() {
                uses.push(FieldUse { contract, places });
            }
        }
        return Ok(RenamedField { rename, uses, file, text, index });
    }
    let cause = format!(
        "the schema of {contract} defines {} in a way that this command cannot edit",
        quoted(rename.old_path())
    );
    Err(Fault::new(Code::Contract, cause, BY_HAND))
}

/// The path and the text of each file of the contract's schema.
fn files_of(contract: &Contract) -> Vec<(PathBuf, String)> {
    let files = RefCell::new(Vec::new());
    let record = |path: &Path, text: Result<String, String>| {
        files.borrow_mut().extend(text.clone().map(|text| (path.to_owned(), text)));
        text
    };
    // The schema has just been loaded. If it has broken since, the caller finds no definition.
    let _ = schema_files::load_schema_with(&contract.schema_file, None, &record);
    files.into_inner()
}

/// Loads the contract's schema as it would be if `file` had this text.
fn load_with(contract: &Contract, file: &Path, text: &str) -> Result<Schema, String> {
    let real_path = file.canonicalize().map_err(|error| format!("it cannot be read ({})", error.kind()))?;
    let substitute = |path: &Path, on_disk| {
        if path.canonicalize().is_ok_and(|path| path == real_path) { Ok(text.to_owned()) } else { on_disk }
    };
    let message = contract.schema.record_name().filter(|_| contract.schema.format() == Format::Protobuf);
    schema_files::load_schema_with(&contract.schema_file, message, &substitute)
}

impl RenamedField<'_> {
    /// The schema of a contract that uses the field, and one place at which it does. The definition is the same in all.
    pub fn first_place(&self) -> (&Schema, &Rename) {
        let FieldUse { contract, places } = &self.uses[0];
        (&contract.schema, &places[0])
    }

    /// What messages call the field's file.
    pub fn file_name(&self) -> String {
        printable(self.file.as_os_str().as_encoded_bytes())
    }

    /// Applies an edit in memory.
    pub fn edited(&self, edit: Edit<'_>) -> Result<EditedFile, Fault> {
        let fault = |why: String| {
            let cause =
                format!("after the next step, the schema in {} could not be used: {why}", self.file_name());
            Fault::new(Code::Contract, cause, "Check the new name, or make this step's change by hand.")
        };
        let (schema, _) = self.first_place();
        let mut texts = edit::apply_to_each(schema.format(), &self.text, &self.rename.old, edit).into_iter();
        let text = texts.nth(self.index).filter(|text| *text != self.text);
        let text = text.ok_or_else(|| fault("this command cannot edit the field".into()))?;
        let mut contracts = Vec::new();
        for FieldUse { contract, .. } in &self.uses {
            let schema = load_with(contract, &self.file, &text).map_err(fault)?;
            contracts.push(Contract { schema: schema.into(), ..(*contract).clone() });
        }
        Ok(EditedFile { text, contracts })
    }
}
