//! Reads the `[routing]` section, which names the headers that carry a routing key.

use outfall_core::capture::{Routing, header};

use crate::config::section::Section;

pub fn read_routing(mut section: Section<'_>) -> Routing {
    let header = section.legal_name("header", "Outfall writes a header of that name itself.", |name| {
        !header::ALL.iter().any(|reserved| reserved.eq_ignore_ascii_case(name))
    });
    let baggage_member =
        section.legal_name("baggage_member", "Use letters, digits, '.', '_' and '-'.", is_http_token);
    let baggage_allow = section.list("baggage_allow");
    section.finish();
    let default = Routing::default();
    Routing {
        header: header.unwrap_or(default.header),
        baggage_member: baggage_member.unwrap_or(default.baggage_member),
        baggage_allow,
    }
}

/// W3C baggage requires a member's name to be an HTTP token.
fn is_http_token(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte))
}
