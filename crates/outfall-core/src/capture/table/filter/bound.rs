//! Resolves a row filter against one version of a table, and evaluates it with SQL's three truth values.

use super::comparison::Operand;
use super::syntax::{Condition, Literal, RowFilter, Test};
use crate::capture::bad_row::BadRow;
use crate::capture::cell::text_of;
use crate::capture::table::version::TableVersion;
use crate::event::{Column, ColumnType, Identifier, OldRow, Value};
use crate::text::quoted;

/// Objects that a user has created have an OID from this one on.
const FIRST_USER_OID: u32 = 16384;

/// Why a filter cannot be evaluated on a table.
#[derive(Debug, PartialEq, Eq)]
pub enum FilterMismatch {
    Missing(Identifier),
    /// `why` completes the sentence "the column ...".
    Unsupported {
        column: String,
        why: &'static str,
    },
}

impl RowFilter {
    /// Checks what only the catalog shows about a column that the filter may read. `names` has all of the table's
    /// columns, and `index` is this column's place among them.
    pub fn check_column<'a>(
        &self,
        (names, index): (impl Iterator<Item = &'a str> + Clone, usize),
        collation_oid: u32,
        is_composite: bool,
    ) -> Result<(), &'static str> {
        let tests = self.condition.tests().into_iter();
        for (_, test) in tests.filter(|(name, _)| name.find(names.clone()) == Some(index)) {
            if is_composite {
                return Err("has a composite type, whose fields decide whether Postgres calls it NULL");
            }
            // Only a collation that a user has created can be nondeterministic.
            if collation_oid >= FIRST_USER_OID && *test != Test::IsNull {
                return Err("has a custom collation, under which different texts may be equal");
            }
        }
        Ok(())
    }
}

/// A row filter, resolved against one version of a table's columns.
#[derive(Debug)]
pub struct BoundFilter {
    condition: Condition<BoundTest>,
    /// The index and the name of each column that the filter reads.
    columns: Vec<(usize, String)>,
    /// The indexes of the columns that every update and delete carries.
    identity: Vec<usize>,
    is_partitioned: bool,
}

#[derive(Debug)]
struct BoundTest {
    /// `None` if the column was added after this version, so that it is NULL in every row.
    index: Option<usize>,
    name: String,
    test: Test<Operand>,
}

impl BoundFilter {
    pub fn new(filter: &RowFilter, version: &TableVersion) -> Result<BoundFilter, FilterMismatch> {
        let condition = filter.condition.try_map(&mut |(name, test)| {
            let index = version.find(name);
            let later = || name.find(version.later_null_columns.iter().map(|column| &*column.name));
            let column = match index {
                Some(index) => &version.shape.columns[index],
                None => {
                    &version.later_null_columns
                        [later().ok_or_else(|| FilterMismatch::Missing(name.clone()))?]
                }
            };
            BoundTest::new(index, column, test)
        })?;
        let identity = version.row_key.iter().filter_map(|name| version.index_of(name)).collect();
        Ok(BoundFilter::from_condition(condition, identity, version.is_partitioned))
    }

    /// Resolves a filter that sees only inserted rows. `find` returns the column for a name, with its index.
    pub fn for_inserts<'a>(
        filter: &RowFilter,
        mut find: impl FnMut(&Identifier) -> Option<(usize, &'a Column)>,
    ) -> Result<BoundFilter, FilterMismatch> {
        let condition = filter.condition.try_map(&mut |(name, test)| {
            let (index, column) = find(name).ok_or_else(|| FilterMismatch::Missing(name.clone()))?;
            BoundTest::new(Some(index), column, test)
        })?;
        Ok(BoundFilter::from_condition(condition, Vec::new(), false))
    }

    fn from_condition(
        condition: Condition<BoundTest>,
        identity: Vec<usize>,
        is_partitioned: bool,
    ) -> BoundFilter {
        let tests = condition.tests().into_iter();
        let columns = tests.filter_map(|test| Some((test.index?, test.name.clone()))).collect();
        BoundFilter { condition, columns, identity, is_partitioned }
    }

    /// The index and the name of each column that the filter reads. A column may come more than once.
    pub fn columns(&self) -> impl Iterator<Item = (usize, &str)> {
        self.columns.iter().map(|(index, name)| (*index, &**name))
    }

    /// Returns a column that the filter reads, and whose old value only REPLICA IDENTITY FULL keeps.
    pub fn column_outside_identity(&self) -> Option<&str> {
        self.columns().find(|(index, _)| !self.identity.contains(index)).map(|(_, name)| name)
    }

    /// Whether the filter is true for `row`. As in a WHERE clause, an unknown result does not count.
    pub fn admits(&self, row: &[Value<'_>]) -> Result<bool, BadRow> {
        Ok(evaluate(&self.condition, row)? == Some(true))
    }

    /// Whether the filter was true for a row before an update or a delete. `old` is `None` if an update to `new` has left
    /// the replica identity as it was.
    pub fn admitted(&self, old: Option<&OldRow<'_>>, new: &[Value<'_>]) -> Result<bool, BadRow> {
        let Some(column) = self.column_outside_identity() else {
            return self.admits(old.map_or(new, |old| &old.values));
        };
        let Some(old) = old.filter(|old| old.is_whole) else {
            return Err(BadRow(format!(
                "`where` reads its column {}, and the WAL does not have that column's old value",
                quoted(column)
            )));
        };
        // Postgres calls an old row whole if the partitioned table has REPLICA IDENTITY FULL, even if the row's partition
        // does not. Such a row has only its key. A needless delete does less harm than a row that is never deleted.
        let is_null_or_key = |(index, value)| value == &Value::Null || self.identity.contains(&index);
        if self.is_partitioned && old.values.iter().enumerate().all(is_null_or_key) {
            return Ok(true);
        }
        self.admits(&old.values)
    }
}

fn bind(test: &Test<Literal>, column: &ColumnType) -> Result<Test<Operand>, &'static str> {
    let for_equality = |literal| Operand::new(column, literal, false);
    Ok(match test {
        Test::IsNull => Test::IsNull,
        Test::Is(literal) => Test::Is(for_equality(literal)?),
        Test::In(literals) => Test::In(literals.iter().map(for_equality).collect::<Result<_, _>>()?),
        Test::Compare(operator, literal) => {
            Test::Compare(*operator, Operand::new(column, literal, operator.needs_order())?)
        }
    })
}

/// Returns `None` for SQL's "unknown".
fn evaluate(condition: &Condition<BoundTest>, row: &[Value<'_>]) -> Result<Option<bool>, BadRow> {
    let (parts, deciding_answer) = match condition {
        Condition::Test(test) => return test.evaluate(row),
        Condition::Not(inner) => return Ok(evaluate(inner, row)?.map(|answer| !answer)),
        Condition::All(parts) => (parts, false),
        Condition::Any(parts) => (parts, true),
    };
    let mut result = Some(!deciding_answer);
    for part in parts {
        match evaluate(part, row)? {
            Some(answer) if answer == deciding_answer => return Ok(Some(answer)),
            Some(_) => {}
            None => result = None,
        }
    }
    Ok(result)
}

impl BoundTest {
    fn new(index: Option<usize>, column: &Column, test: &Test<Literal>) -> Result<BoundTest, FilterMismatch> {
        let name = column.name.clone();
        match bind(test, &column.details) {
            Ok(test) => Ok(BoundTest { index, name, test }),
            Err(why) => Err(FilterMismatch::Unsupported { column: name, why }),
        }
    }

    fn evaluate(&self, row: &[Value<'_>]) -> Result<Option<bool>, BadRow> {
        let value = self.index.map_or(Value::Null, |index| row.get(index).copied().unwrap_or(Value::Unsent));
        let compare = |operand: &Operand| {
            let ordering = text_of(value, &self.name)?.and_then(|text| operand.compare(text));
            ordering.ok_or_else(|| {
                BadRow(format!("its column {} holds a value that `where` cannot read", quoted(&self.name)))
            })
        };
        Ok(match &self.test {
            Test::IsNull => Some(value == Value::Null),
            Test::Is(operand) => Some(value != Value::Null && compare(operand)?.is_eq()),
            _ if value == Value::Null => None,
            Test::Compare(operator, operand) => Some(operator.holds(compare(operand)?)),
            Test::In(operands) => {
                for operand in operands {
                    if compare(operand)?.is_eq() {
                        return Ok(Some(true));
                    }
                }
                Some(false)
            }
        })
    }
}
