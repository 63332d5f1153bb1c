//! Assembles the script: one transaction, followed by a check of what the transaction could not do.
//! The functions at the end build the PL/pgSQL that the sections are made of.

use outfall_core::capture::SourceTarget;
use outfall_core::event::Identifier;

use crate::postgres::literal;

pub struct Script {
    /// The role that gets the permissions, as an SQL identifier.
    pub role: String,
    /// The same role, as an SQL string.
    pub role_literal: String,
    transaction: String,
    /// PL/pgSQL statements for the final check. They can append lines to the variable `missing`.
    checks: Vec<String>,
}

impl Script {
    /// `subject` and `database` are descriptions for the opening comment.
    pub fn new(subject: &str, database: &str, role_name: &str) -> Script {
        let transaction = format!(
            "-- The Postgres permissions of {subject}.\n\
             -- Apply this in {database}, as its owner or a superuser, with psql -v ON_ERROR_STOP=1.\n\
             -- You can apply it again. If you may not grant a permission, it fails and names the command to run.\n\
             \n\
             BEGIN;\n\
             SET LOCAL client_min_messages = warning;\n"
        );
        Script {
            role: Identifier::quote_if_needed(role_name),
            role_literal: literal(role_name),
            transaction,
            checks: Vec::new(),
        }
    }

    /// Adds `sql` to the transaction, under a comment.
    pub fn section(&mut self, comment: &str, sql: &str) {
        self.transaction += &format!("\n-- {comment}\n{sql}");
    }

    /// Makes the script fail at its end if `is_missing` holds. The error says that `who` must run `command`.
    pub fn require(&mut self, is_missing: &str, who: &str, command: &str) {
        self.require_computed(is_missing, who, &literal(command));
    }

    /// Like [`Script::require`], but the command is the value of an SQL expression.
    pub fn require_computed(&mut self, is_missing: &str, who: &str, command_expression: &str) {
        let lead = literal(&format!("  As {who}, run: "));
        self.check(when(
            is_missing,
            &format!("missing := missing || E'\\n' || {lead} || {command_expression};"),
        ));
    }

    /// Adds a PL/pgSQL statement to the final check.
    pub fn check(&mut self, statement: String) {
        self.checks.push(statement);
    }

    pub fn role_is_absent(&self) -> String {
        format!("NOT EXISTS (SELECT FROM pg_roles WHERE rolname = {})", self.role_literal)
    }

    pub fn finish(self) -> String {
        // Without ON_ERROR_STOP, psql runs the check even after the transaction has been rolled back.
        let rolled_back = "RAISE 'nothing was applied' USING HINT = 'Fix the first error above.';";
        let heading = literal(&format!("the role {} still lacks permissions:", self.role));
        let report = format!(
            "RAISE insufficient_privilege USING MESSAGE = {heading} || missing,\n    \
             HINT = 'Then apply this script again. If there is an earlier error above, fix that first.';"
        );
        let mut statements = vec![when(&self.role_is_absent(), rolled_back)];
        statements.extend(self.checks);
        statements.push(when("missing <> ''", &report));
        format!(
            "{}\nCOMMIT;\n\n-- Report anything that you were not allowed to do. This changes nothing.\n{}",
            self.transaction,
            block_with("missing text := '';", &statements)
        )
    }
}

pub fn table_name(target: &SourceTarget) -> String {
    format!(
        "{}.{}",
        Identifier::quote_if_needed(&target.schema.text),
        Identifier::quote_if_needed(&target.table.text)
    )
}

pub fn when(condition: &str, statements: &str) -> String {
    format!("IF {condition} THEN\n{}\nEND IF;", indent(statements))
}

/// Runs `statement`, and continues if the administrator is not allowed to. The caller must add a check of the
/// outcome to the script.
pub fn attempt(statement: &str) -> String {
    format!(
        "BEGIN\n{}\nEXCEPTION WHEN insufficient_privilege THEN\n    NULL; -- Reported at the end.\nEND;",
        indent(statement)
    )
}

/// Aborts the transaction, because `who` must first run `command`.
pub fn stop(cause: &str, who: &str, command: &str) -> String {
    let hint = format!("Nothing was applied. As {who}, run: {command} Then apply this script again.");
    format!(
        "RAISE insufficient_privilege USING MESSAGE = {},\n    HINT = {};",
        literal(cause),
        literal(&hint)
    )
}

pub fn warn(cause: &str, who: &str, command: &str) -> String {
    let hint = format!("As {who}, run: {command}");
    format!("RAISE WARNING USING MESSAGE = {},\n    HINT = {};", literal(cause), literal(&hint))
}

pub fn block(statements: &[String]) -> String {
    block_with("", statements)
}

/// A `DO` block. `declarations` can be empty.
pub fn block_with(declarations: &str, statements: &[String]) -> String {
    let mut body = String::new();
    if !declarations.is_empty() {
        body += &format!("DECLARE\n{}\n", indent(declarations));
    }
    body += &format!("BEGIN\n{}\nEND\n", indent(&statements.join("\n")));
    // A table's or a role's name can contain `$$`.
    let mut delimiter = "$$".to_owned();
    while body.contains(&delimiter) {
        delimiter.insert(1, 'x');
    }
    format!("DO {delimiter}\n{body}{delimiter};\n")
}

/// Indents each line by one level. A line break inside quotes is part of a name or a string, and is left alone.
fn indent(sql: &str) -> String {
    let mut indented = String::from("    ");
    let mut open_quote = None;
    for character in sql.chars() {
        indented.push(character);
        match (open_quote, character) {
            (None, '\n') => indented += "    ",
            (None, '\'' | '"') => open_quote = Some(character),
            (Some(quote), _) if quote == character => open_quote = None,
            _ => {}
        }
    }
    indented
}
