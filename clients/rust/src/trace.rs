//! Reads and writes the W3C trace context, which travels in the headers `traceparent` and `tracestate`.
//!
//! The kit does not use OpenTelemetry's global propagator, because that does nothing until an application sets it.

use opentelemetry::Context;
use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt as _, TraceFlags, TraceId, TraceState};

pub const TRACEPARENT: &str = "traceparent";
pub const TRACESTATE: &str = "tracestate";
/// The W3C standard's limit for one `tracestate` header.
const MAX_STATE_MEMBERS: usize = 32;

/// The values of the two headers. A header that is absent has an empty value.
#[derive(Default)]
pub struct TraceHeaders {
    pub traceparent: String,
    pub tracestate: String,
}

impl TraceHeaders {
    /// Returns the headers for the current span, or `None` if there is no current span.
    pub fn current() -> Option<TraceHeaders> {
        Context::map_current(|context| TraceHeaders::of(context.span().span_context()))
    }

    fn of(span: &SpanContext) -> Option<TraceHeaders> {
        if !span.is_valid() {
            return None;
        }
        let traceparent = format!("00-{}-{}-{:02x}", span.trace_id(), span.span_id(), span.trace_flags());
        let tracestate = span.trace_state().header();
        // OpenTelemetry accepts a NUL in a value, and Postgres would reject it.
        let tracestate = if is_printable(tracestate.as_bytes()) { tracestate } else { String::new() };
        Some(TraceHeaders { traceparent, tracestate })
    }
}

/// Returns the span that the values of a record's headers name, or `None` if `traceparent` is malformed. A
/// malformed `tracestate` is ignored.
pub fn parse(traceparent: &[u8], tracestate: &[u8]) -> Option<SpanContext> {
    let mut fields = str::from_utf8(traceparent).ok()?.trim_ascii().split('-');
    let version = parse_hex(fields.next()?, 2)?;
    let trace_id = TraceId::from(parse_hex(fields.next()?, 32)?);
    let span_id = SpanId::from(parse_hex(fields.next()?, 16)? as u64);
    let flags = TraceFlags::new(parse_hex(fields.next()?, 2)? as u8);
    // Only a later version of the standard may have more fields.
    if version == 0xff || (version == 0 && fields.next().is_some()) {
        return None;
    }
    let state = parse_state(tracestate).unwrap_or_default();
    let span = SpanContext::new(trace_id, span_id, flags, true, state);
    span.is_valid().then_some(span)
}

/// Parses exactly `digits` hex digits, which must be in lower case.
fn parse_hex(text: &str, digits: usize) -> Option<u128> {
    let is_valid = text.len() == digits && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
    if is_valid { u128::from_str_radix(text, 16).ok() } else { None }
}

/// `TraceState::from_str` would reject the spaces and the empty members that the standard allows.
fn parse_state(tracestate: &[u8]) -> Option<TraceState> {
    let mut members: Vec<(&str, &str)> = Vec::new();
    for member in str::from_utf8(tracestate).ok()?.split(',').map(str::trim_ascii) {
        if member.is_empty() {
            continue;
        }
        if members.len() == MAX_STATE_MEMBERS || member.starts_with('=') || !is_printable(member.as_bytes()) {
            return None;
        }
        members.push(member.split_once('=')?);
    }
    TraceState::from_key_value(members).ok()
}

fn is_printable(text: &[u8]) -> bool {
    text.iter().all(|byte| matches!(byte, b' '..=b'~'))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-00ad6b7169203331-03";

    fn read_and_write(traceparent: &str, tracestate: &str) -> Option<TraceHeaders> {
        TraceHeaders::of(&parse(traceparent.as_bytes(), tracestate.as_bytes())?)
    }

    #[test]
    fn a_traceparent_is_written_as_it_was_read() {
        let later_version = PARENT.replacen("00", "01", 1) + "-more";
        for traceparent in [PARENT, &later_version] {
            assert_eq!(read_and_write(traceparent, "").unwrap().traceparent, PARENT);
        }
    }

    #[test]
    fn a_malformed_traceparent_is_ignored() {
        for traceparent in [
            String::new(),
            PARENT.to_uppercase(),
            PARENT.replacen("00", "ff", 1),
            PARENT.replacen("0af", "+af", 1),
            PARENT.replacen("0af", "éf", 1),
            PARENT.replace("00ad6b7169203331", "0000000000000000"),
            PARENT.replace("0af7651916cd43dd8448eb211c80319c", &"0".repeat(32)),
            PARENT.replace("-03", ""),
            format!("{PARENT}-more"),
        ] {
            assert!(read_and_write(&traceparent, "a=1").is_none(), "{traceparent}");
        }
    }

    #[test]
    fn a_malformed_tracestate_does_not_cost_the_trace() {
        let too_long = "a=1,".repeat(MAX_STATE_MEMBERS + 1);
        for (given, written) in
            [("b=2, a=1,,", "b=2,a=1"), ("a", ""), ("=1", ""), ("a=\0", ""), (&too_long, "")]
        {
            assert_eq!(read_and_write(PARENT, given).unwrap().tracestate, written);
        }
    }
}
