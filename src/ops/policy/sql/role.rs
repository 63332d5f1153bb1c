//! Creates the role, and lets it log in and replicate.
//!
//! Each statement runs only if its effect is missing. Before Postgres 16, only a superuser can alter a role that
//! has REPLICATION, even if nothing would change. From 16 on, an administrator needs ADMIN OPTION on the role,
//! and can grant REPLICATION only if the administrator has it too.

use super::script::{Script, attempt, block, stop, when};

const HAS_RDS_REPLICATION: &str = "EXISTS (SELECT FROM pg_roles WHERE rolname = 'rds_replication')";

/// `options` follow the role's name in `CREATE ROLE`.
pub fn create(script: &mut Script, options: &str) {
    let role = &script.role;
    let command = format!("CREATE ROLE {role}{options};");
    let refusal = stop(&format!("you may not create the role {role}"), "a role with CREATEROLE", &command);
    let may_not_create = "NOT (SELECT rolsuper OR rolcreaterole FROM pg_roles WHERE rolname = current_user)";
    let statements = format!("{}\n{command}", when(may_not_create, &refusal));
    let sql = block(&[when(&script.role_is_absent(), &statements)]);
    script.section("The role. This does not set a password.", &sql);
}

pub fn allow_login(script: &mut Script) {
    let is_missing = format!("NOT {}", attribute(script, "rolcanlogin"));
    let command = format!("ALTER ROLE {} LOGIN;", script.role);
    let statement = attempt_and_require(script, &is_missing, "a superuser or the role's creator", &command);
    script.section("Log in.", &block(&[statement]));
}

pub fn allow_iam_login(script: &mut Script) {
    let is_missing = format!("NOT pg_has_role({}, 'rds_iam', 'MEMBER')", script.role_literal);
    let command = format!("GRANT rds_iam TO {};", script.role);
    let statement = attempt_and_require(script, &is_missing, "a member of rds_superuser", &command);
    script.section(
        "Log in with an IAM token. The parameter rds.iam_auth_for_replication must be 1.",
        &block(&[statement]),
    );
}

pub fn allow_replication(script: &mut Script) {
    let lacks_attribute = format!("NOT {}", attribute(script, "rolsuper OR rolreplication"));

    let is_missing_on_rds = format!(
        "{lacks_attribute}\n    AND EXISTS (SELECT FROM pg_roles WHERE rolname = 'rds_replication' \
         AND NOT pg_has_role({}, oid, 'USAGE'))",
        script.role_literal
    );
    let command = format!("GRANT rds_replication TO {};", script.role);
    let on_rds = attempt_and_require(script, &is_missing_on_rds, "a member of rds_superuser", &command);

    let is_missing_elsewhere = format!("{lacks_attribute}\n    AND NOT {HAS_RDS_REPLICATION}");
    let command = format!("ALTER ROLE {} REPLICATION;", script.role);
    let who = "a superuser, or the administrator role of your managed service";
    let elsewhere = attempt_and_require(script, &is_missing_elsewhere, who, &command);

    script.section(
        "Create the slot and read the WAL. Amazon RDS grants this through a role.",
        &block(&[on_rds, elsewhere]),
    );
}

/// Returns a statement that attempts `command` if it is needed, and has the script check the outcome at its end.
fn attempt_and_require(script: &mut Script, is_missing: &str, who: &str, command: &str) -> String {
    script.require(is_missing, who, command);
    when(is_missing, &attempt(command))
}

/// A subquery that evaluates `expression` on the role's row of `pg_roles`.
fn attribute(script: &Script, expression: &str) -> String {
    format!("(SELECT {expression} FROM pg_roles WHERE rolname = {})", script.role_literal)
}
