//! Writes a row filter as an SQL condition.

use super::syntax::{Condition, Literal, Operator, RowFilter, Test};
use crate::event::Identifier;

impl RowFilter {
    /// `column` returns the SQL for a column, and `quote` returns that for a string.
    pub fn to_sql(&self, column: impl Fn(&Identifier) -> String, quote: fn(&str) -> String) -> String {
        let literal = |literal: &Literal| match literal {
            Literal::Boolean(flag) => flag.to_string(),
            Literal::Number(number) => number.clone(),
            Literal::Text(text) => quote(text),
        };
        condition_sql(&self.condition, &|(name, test): &(Identifier, Test<Literal>)| {
            let test = match test {
                Test::IsNull => "IS NULL".to_owned(),
                Test::Is(value) => format!("IS {}", literal(value)),
                Test::Compare(operator, value) => format!("{} {}", symbol(*operator), literal(value)),
                Test::In(values) => format!("IN ({})", Vec::from_iter(values.iter().map(literal)).join(", ")),
            };
            format!("{} {test}", column(name))
        })
    }
}

fn condition_sql<T>(condition: &Condition<T>, test_sql: &dyn Fn(&T) -> String) -> String {
    let join = |parts: &[Condition<T>], word: &str| {
        Vec::from_iter(parts.iter().map(|part| condition_sql(part, test_sql))).join(word)
    };
    let sql = match condition {
        Condition::Test(test) => test_sql(test),
        Condition::Not(inner) => format!("NOT {}", condition_sql(inner, test_sql)),
        Condition::All(parts) => join(parts, " AND "),
        Condition::Any(parts) => join(parts, " OR "),
    };
    format!("({sql})")
}

fn symbol(operator: Operator) -> &'static str {
    match operator {
        Operator::Equal => "=",
        Operator::NotEqual => "<>",
        Operator::Less => "<",
        Operator::AtMost => "<=",
        Operator::Greater => ">",
        Operator::AtLeast => ">=",
    }
}
