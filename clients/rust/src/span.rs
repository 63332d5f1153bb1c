//! The consumer span in which a handler runs, as OpenTelemetry's messaging conventions describe it.
//!
//! A span never gets the record's key or value. It also never gets an error's text, which can quote the value.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use opentelemetry::global::{self, BoxedTracer};
use opentelemetry::trace::{Span as _, SpanBuilder, SpanKind, Status, TraceContextExt as _, Tracer as _};
use opentelemetry::{Context, InstrumentationScope, KeyValue};

use crate::baggage;
use crate::event::Event;
use crate::trace::{self, TRACEPARENT, TRACESTATE};

/// The `error.type` of a handler that panicked.
pub const PANIC: &str = "panic";

/// Starts the spans of one consumer, with the global tracer provider that was set when it was created.
pub struct ConsumerTracer {
    tracer: BoxedTracer,
    group: String,
    /// Whether the first span showed that no SDK is installed. No further spans are built then.
    has_no_sdk: AtomicBool,
}

/// The parts of a record that its span needs. A header that is absent has an empty value.
pub struct TracedRecord<'a> {
    topic: &'a str,
    partition: i32,
    offset: i64,
    id: &'a [u8],
    traceparent: &'a [u8],
    tracestate: &'a [u8],
}

/// One call of a handler. Dropping it ends the span, even if the handler has kept a copy of the context.
pub struct HandlerSpan {
    context: Context,
    /// Whether the kit started the span of `context`. Otherwise it is the record's own, or the application's.
    is_own: bool,
}

impl<'a> TracedRecord<'a> {
    pub fn new(
        topic: &'a str,
        partition: i32,
        offset: i64,
        headers: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> TracedRecord<'a> {
        let mut record =
            TracedRecord { topic, partition, offset, id: b"", traceparent: b"", tracestate: b"" };
        for (name, value) in headers {
            let value = value.unwrap_or_default();
            if name == b"id" {
                record.id = value;
            } else if name.eq_ignore_ascii_case(TRACEPARENT.as_bytes()) && !value.is_empty() {
                record.traceparent = value;
            } else if name.eq_ignore_ascii_case(TRACESTATE.as_bytes()) && !value.is_empty() {
                record.tracestate = value;
            }
        }
        record
    }
}

impl ConsumerTracer {
    /// `group` is the consumer group that this version uses.
    pub fn new(group: &str) -> ConsumerTracer {
        let scope =
            InstrumentationScope::builder(env!("CARGO_PKG_NAME")).with_version(env!("CARGO_PKG_VERSION"));
        ConsumerTracer {
            tracer: global::tracer_with_scope(scope.build()),
            group: group.to_owned(),
            has_no_sdk: AtomicBool::new(false),
        }
    }

    /// Starts a span as a child of the record's trace. `base` is the context that has the record's baggage.
    ///
    /// Without an SDK, the record's own trace context becomes the current one, so it is passed on unchanged.
    pub fn start(&self, record: &TracedRecord<'_>, base: Context) -> HandlerSpan {
        let parent = match trace::parse(record.traceparent, record.tracestate) {
            Some(remote) => base.with_remote_span_context(remote),
            None => base,
        };
        if self.has_no_sdk.load(Relaxed) {
            return HandlerSpan { context: parent, is_own: false };
        }
        let span = self.tracer.build_with_context(self.describe(record), &parent);
        // An SDK gives every span a new id, even a span that it does not sample.
        if span.span_context().span_id() == parent.span().span_context().span_id() {
            self.has_no_sdk.store(true, Relaxed);
            return HandlerSpan { context: parent, is_own: false };
        }
        HandlerSpan { context: parent.with_span(span), is_own: true }
    }

    /// Like [`ConsumerTracer::start`], but reads the baggage from the event too.
    pub fn start_for(&self, event: &Event) -> HandlerSpan {
        let members = event.members();
        let base = if members.0.is_empty() { Context::current() } else { baggage::context_of(&members) };
        self.start(&TracedRecord::new(&event.topic, event.partition, event.offset, event.raw_headers()), base)
    }

    fn describe(&self, record: &TracedRecord<'_>) -> SpanBuilder {
        let mut attributes: Vec<KeyValue> = vec![
            KeyValue::new("messaging.system", "kafka"),
            KeyValue::new("messaging.operation.name", "process"),
            KeyValue::new("messaging.operation.type", "process"),
            KeyValue::new("messaging.destination.name", record.topic.to_owned()),
            KeyValue::new("messaging.destination.partition.id", record.partition.to_string()),
            KeyValue::new("messaging.kafka.offset", record.offset),
            KeyValue::new("messaging.consumer.group.name", self.group.clone()),
        ];
        if let Ok(id) = str::from_utf8(record.id)
            && !id.is_empty()
        {
            attributes.push(KeyValue::new("messaging.message.id", id.to_owned()));
        }
        let name = format!("process {}", record.topic);
        SpanBuilder::from_name(name).with_kind(SpanKind::Consumer).with_attributes(attributes)
    }
}

impl HandlerSpan {
    /// The context that must be current while the handler runs.
    pub fn context(&self) -> Context {
        self.context.clone()
    }

    pub fn fail(&self, error_type: &'static str) {
        if self.is_own {
            let span = self.context.span();
            span.set_attribute(KeyValue::new("error.type", error_type));
            span.set_status(Status::error(""));
        }
    }
}

impl Drop for HandlerSpan {
    fn drop(&mut self) {
        if self.is_own {
            if std::thread::panicking() {
                self.fail(PANIC);
            }
            self.context.span().end();
        }
    }
}
