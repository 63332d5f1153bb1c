//! Grants privileges on the database, schemas and tables.
//!
//! A GRANT that the administrator may not make often succeeds with only a warning. So the script makes a grant
//! only if the administrator can, and checks at its end that the role has the privilege. The role may have it
//! anyway: in Postgres 14, a database's owner cannot grant USAGE on the schema `public`, but every role has it.

use outfall_core::event::Identifier;

use super::script::{Script, block, when};
use crate::postgres::literal;

#[derive(Clone, Copy)]
pub enum Object<'a> {
    Database(&'a str),
    Schema(&'a str),
    /// Unlike the other two names, this one is already qualified and quoted.
    Table(&'a str),
}

pub fn grant(script: &mut Script, purpose: &str, privileges: &[&str], object: Object<'_>) {
    let (kind, name, target) = match object {
        Object::Database(name) => {
            ("database", name, format!("DATABASE {}", Identifier::quote_if_needed(name)))
        }
        Object::Schema(name) => ("schema", name, format!("SCHEMA {}", Identifier::quote_if_needed(name))),
        Object::Table(name) => ("table", name, name.to_owned()),
    };
    // Given a list of privileges, these functions test for any of them and not for all.
    let has_all = |role: &str, option: &str| {
        let tests = privileges.iter().map(|privilege| {
            format!("has_{kind}_privilege({role}, {}, '{privilege}{option}')", literal(name))
        });
        Vec::from_iter(tests).join(" AND ")
    };
    let command = format!("GRANT {} ON {target} TO {};", privileges.join(", "), script.role);
    let may_grant = has_all("current_user", " WITH GRANT OPTION");
    let is_missing = format!("NOT ({})", has_all(&script.role_literal, ""));
    script.section(purpose, &block(&[when(&may_grant, &command)]));
    script.require(&is_missing, &format!("the {kind}'s owner or a superuser"), &command);
}

/// For a consumer or a route map, whose database is not named in the connector file.
pub fn connect_to_current_database(script: &mut Script) {
    let role = &script.role_literal;
    let is_missing = format!("NOT has_database_privilege({role}, current_database(), 'CONNECT')");
    let may_grant = "has_database_privilege(current_database(), 'CONNECT WITH GRANT OPTION')";
    let command = format!("format('GRANT CONNECT ON DATABASE %I TO %I;', current_database(), {role})");
    let statement = when(&format!("{is_missing}\n    AND {may_grant}"), &format!("EXECUTE {command};"));
    script.section("Connect to the database.", &block(&[statement]));
    script.require_computed(&is_missing, "the database's owner or a superuser", &command);
}
