//! Decides which metadata members are routing keys, and which may become headers or stay in the baggage.

use super::member::{SIGNADOT_KEY, is_any_of, is_named};
use crate::capture::headers::{Routing, header};

const KEY_SPELLINGS: [&str; 4] = ["routing-key", "routing_key", "routingkey", SIGNADOT_KEY];
/// The headers of W3C trace context, which are allowed even if the allow list omits them.
pub const TRACE_HEADERS: [&str; 2] = ["traceparent", "tracestate"];

/// One source's settings for turning metadata into headers.
#[derive(Debug)]
pub struct Rules {
    pub(super) routing: Routing,
    /// The names under which a routing key is recognised. If a row has several, the earliest in this list
    /// wins.
    key_names: Vec<String>,
    /// The members that may become headers. `None` allows all of them.
    allowed_headers: Option<Vec<String>>,
    /// The headers that metadata must not set, because the record gets them from elsewhere.
    reserved_headers: Vec<String>,
}

impl Rules {
    /// `configured_headers` names the headers that come from columns or settings, which metadata must not
    /// set.
    pub fn new<'a>(
        routing: &Routing,
        allowed_headers: Option<Vec<String>>,
        configured_headers: impl Iterator<Item = &'a str>,
    ) -> Rules {
        let key_names = [&*routing.baggage_member, &routing.header].into_iter().chain(KEY_SPELLINGS);
        let mut reserved_headers: Vec<String> = configured_headers.map(str::to_owned).collect();
        reserved_headers.extend(
            [
                header::POSITION,
                header::COMMIT_TIME,
                header::REPLAY_ID,
                header::WRITER,
                header::MOVED,
                &routing.header,
            ]
            .map(str::to_owned),
        );
        Rules {
            routing: routing.clone(),
            key_names: key_names.map(str::to_owned).collect(),
            allowed_headers,
            reserved_headers,
        }
    }

    /// If `name` is the name of a routing key, returns its rank. A lower rank wins.
    pub(super) fn key_rank(&self, name: &[u8]) -> Option<usize> {
        self.key_names.iter().position(|key_name| is_named(name, key_name))
    }

    pub(super) fn allows_header(&self, name: &[u8]) -> bool {
        let allowed = is_any_of(name, &TRACE_HEADERS)
            || self.allowed_headers.as_ref().is_none_or(|names| is_any_of(name, names));
        allowed && !is_any_of(name, &self.reserved_headers)
    }

    pub(super) fn allows_baggage_member(&self, name: &[u8]) -> bool {
        let routing = &self.routing;
        // Routing keys are removed, because the chosen key is written as `baggage_member`. Signadot's member is
        // the exception: it stays, because Signadot's own routing looks for it.
        let is_key = self.key_rank(name).is_some();
        let is_signadot_key = is_named(name, SIGNADOT_KEY) && !is_named(name, &routing.baggage_member);
        let is_allowed = routing.baggage_allow.as_ref().is_none_or(|names| is_any_of(name, names));
        (!is_key || is_signadot_key) && is_allowed
    }
}
