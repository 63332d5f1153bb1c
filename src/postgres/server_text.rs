//! The only places where Outfall depends on the text of a server's errors.
//!
//! That text changes between releases, and follows `lc_messages`. Prefer the SQLSTATE, together with the
//! routine if need be (see `Error::is_raised_by`). Add a function here only if those cannot tell the cases apart,
//! and name the server test that pins it.

use outfall_core::event::Lsn;

/// Whether a login was refused because `pg_hba.conf` has no line for it, or has a `reject` line.
///
/// A missing client certificate has the same SQLSTATE and routine. Translations keep the file's name.
///
/// Pinned by `postgres_logins::the_more_useful_of_two_refusals_is_reported`.
pub fn is_refusal_by_pg_hba(message: &str) -> bool {
    message.contains("pg_hba.conf")
}

/// Whether the message is PgBouncer's "unsupported startup parameter: replication".
///
/// PgBouncer gives its errors one SQLSTATE and no routine, and does not translate them.
///
/// Pinned by `network::a_pooler_that_refuses_the_replication_flag_is_named`. That test imitates the pooler, so it
/// would not notice a change in PgBouncer's wording.
pub fn is_unsupported_startup_parameter(message: &str) -> bool {
    message.contains("startup parameter")
}

/// Returns the LSN of the change at which the output plugin failed. Only the end of the error's context has it:
/// `slot "s", output plugin "pgoutput", in the change callback, associated LSN 0/16B3748`.
///
/// Every translation ends with the LSN, but not every one has a space before it.
///
/// Pinned by `repairs::a_change_of_publication_loses_no_row_that_the_slot_can_give`.
pub fn failed_change_lsn(context: &[u8]) -> Option<Lsn> {
    let last_word = context.rsplit(|byte| !byte.is_ascii_hexdigit() && *byte != b'/').next()?;
    str::from_utf8(last_word).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_failed_change_is_found_in_any_language() {
        for (context, expected) in [
            ("in the change callback, associated LSN 0/16B3748", Some(Lsn(0x16B3748))),
            ("关联的 LSN 地址为0/16B3748", Some(Lsn(0x16B3748))),
            ("in the startup callback", None),
        ] {
            assert_eq!(failed_change_lsn(context.as_bytes()), expected, "{context}");
        }
    }
}
