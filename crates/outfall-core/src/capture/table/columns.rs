//! Chooses the columns that a table's records are built from, and refuses settings that do not fit the table.

use std::collections::HashMap;

use super::config::TableConfig;
use super::filter::{BoundFilter, FilterMismatch};
use super::mask::{Mask, Masker, masked_column};
use super::struct_columns::{StructColumn, StructColumns};
use super::version::{TableVersion, Treatment};
use crate::capture::cell::Cell;
use crate::capture::columns::MissingColumn;
use crate::capture::derived::Part;
use crate::capture::format::Format;
use crate::capture::metadata::MetadataColumn;
use crate::event::{Identifier, TableName};
use crate::text::quoted;

/// Why the settings cannot be used for a table.
#[derive(Debug)]
pub enum TableMismatch {
    Missing(MissingColumn),
    /// The settings exclude this column, although it is part of the key.
    ExcludedKey(String),
    /// The same, in a section that has masks. There, `excluded_key` allows only a hash in the key.
    ExcludedKeyBesideMasks(String),
    /// The settings hash this column of the key, and do not allow that.
    HashedKey(String),
    /// The settings truncate or replace this column of the key, so different rows could get the same key.
    CollidingKey(String),
    /// The settings mask this column, and also name it as the metadata column.
    MaskedMetadata(String),
    Filter(FilterMismatch),
    /// No legal topic name can be built, for this reason.
    Topic(&'static str),
    /// No schema can be derived, for this reason.
    Schema(String),
    /// A transform fails for every row, for this reason.
    Transform(String),
    /// A step keeps data out of the topic of another name of the table, but its condition does not hold for this name.
    SkippedStep {
        step: &'static str,
        other_name: TableName,
    },
}

/// The columns that a table's records are built from.
pub struct UsedColumns {
    pub key: StructColumns,
    pub row: StructColumns,
    pub metadata: Option<MetadataColumn>,
    pub filter: Option<BoundFilter>,
}

impl UsedColumns {
    pub fn find(config: &TableConfig, version: &TableVersion) -> Result<Self, TableMismatch> {
        let struct_column = |index: usize, part: Part| {
            let column = &version.shape.columns[index];
            let treatment = &version.treatments[index];
            let format = if part == Part::Key { config.key_format } else { config.value_format };
            let mut cell = Cell::new(index, column, format, config.types);
            let mut masker = None;
            let mut debezium_mask = None;
            match treatment {
                Treatment::Mask(Mask::Debezium(_)) if part == Part::Key => {}
                Treatment::Mask(Mask::Debezium(mask)) => {
                    debezium_mask = mask.bind(&column.details, &mut cell.field.schema);
                }
                Treatment::Mask(mask) => {
                    cell = Cell::new(index, &masked_column(column), format, config.types);
                    masker = Masker::new(mask);
                }
                Treatment::Publish | Treatment::Withhold => {}
            }
            let is_protected =
                *treatment != Treatment::Publish || config.transforms.hides_key_column(&column.name);
            StructColumn::new(cell, masker, is_protected, config, format.notation())
                .with_debezium_mask(debezium_mask)
        };
        let key = key_indexes(config, version)?.into_iter();
        let row = (0..version.shape.columns.len())
            .filter(|index| version.treatments[*index] != Treatment::Withhold);
        let metadata = metadata_index(config, version)?.map(|index| MetadataColumn {
            cell: Cell::new(index, &version.shape.columns[index], Format::Raw, config.types),
            format: config.metadata_format,
        });
        let filter = config.filter.as_ref().filter(|_| !version.is_already_filtered);
        let filter = filter.map(|filter| BoundFilter::new(filter, version)).transpose();
        let key = key.map(|index| struct_column(index, Part::Key)).collect();
        let row = row.map(|index| struct_column(index, Part::Value)).collect();
        check_field_names(&key)?;
        check_field_names(&row)?;
        Ok(UsedColumns { key, row, metadata, filter: filter.map_err(TableMismatch::Filter)? })
    }
}

/// Fails if adjusting the names has given two columns the same one.
fn check_field_names(columns: &StructColumns) -> Result<(), TableMismatch> {
    let mut by_field_name = HashMap::new();
    for column in columns.iter() {
        if let Some(other) = by_field_name.insert(&column.field_name, &column.cell.name) {
            let [first, second, field] = [other, &column.cell.name, &column.field_name].map(quoted);
            return Err(TableMismatch::Schema(format!(
                "its columns {first} and {second} would both be the field {field}"
            )));
        }
    }
    Ok(())
}

fn key_indexes(config: &TableConfig, version: &TableVersion) -> Result<Vec<usize>, TableMismatch> {
    let key = config.key_indexes(version).map_err(|column| missing("key", column))?;
    for &index in &key {
        let mismatch = match &version.treatments[index] {
            Treatment::Publish | Treatment::Mask(Mask::Debezium(_)) => continue,
            Treatment::Mask(mask) if mask.can_collide() => TableMismatch::CollidingKey,
            Treatment::Withhold if may_hide_a_mask(config, version, index) => {
                TableMismatch::ExcludedKeyBesideMasks
            }
            _ if config.keeps_excluded_key => continue,
            Treatment::Mask(_) => TableMismatch::HashedKey,
            Treatment::Withhold => TableMismatch::ExcludedKey,
        };
        return Err(mismatch(version.shape.columns[index].name.clone()));
    }
    Ok(key)
}

/// Whether a withheld column may also be a masked one. An exclusion wins over a mask, so a key that kept such a column
/// would have its raw value. That would happen if a hashed column were renamed to a name that `columns` lacks.
fn may_hide_a_mask(config: &TableConfig, version: &TableVersion, index: usize) -> bool {
    let name = version.present_names[index].as_ref().unwrap_or(&version.shape.columns[index].name);
    let tables = std::slice::from_ref(&version.shape.table);
    let has_own_masks = config.masks.iter().any(|(_, mask)| !matches!(mask, Mask::Debezium(_)));
    has_own_masks && config.treatment(tables, name) != Treatment::Publish
}

/// An excluded column is read as metadata only if the connector file names it for that. A masked column never is,
/// because its headers would have either the raw value or a routing key that nobody has set.
fn metadata_index(config: &TableConfig, version: &TableVersion) -> Result<Option<usize>, TableMismatch> {
    let Some(setting) = &config.metadata else { return Ok(None) };
    if !setting.required {
        let context = version.context_column.as_ref().and_then(|name| version.index_of(name));
        return Ok(context.filter(|index| version.treatments[*index] == Treatment::Publish));
    }
    let index = version.find(&setting.name).ok_or_else(|| missing("metadata", setting.name.clone()))?;
    match version.treatments[index] {
        Treatment::Mask(_) => Err(TableMismatch::MaskedMetadata(version.shape.columns[index].name.clone())),
        _ => Ok(Some(index)),
    }
}

fn missing(setting: &str, column: Identifier) -> TableMismatch {
    TableMismatch::Missing(MissingColumn { setting: setting.into(), column })
}
