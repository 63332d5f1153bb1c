//! The process's log, whose level can be changed while it runs.

use std::fmt;
use std::io::IsTerminal;
use std::sync::OnceLock;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Map, Value};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Registry, reload};

use crate::config::LogFormat;
use crate::support::progress;

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();
static CHANGED_AT_MS: AtomicI64 = AtomicI64::new(0);

/// Enables only Outfall's own log. The logs of other crates can hold queries and payloads.
fn outfall_only(level: LevelFilter) -> Targets {
    Targets::new().with_target("outfall", level)
}

/// Starts logging to stderr. Call this only once.
pub fn start(level: LevelFilter, format: LogFormat) {
    let (filter, handle) = reload::Layer::new(outfall_only(level));
    FILTER.get_or_init(|| handle);
    let registry = tracing_subscriber::registry().with(filter);
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(|| progress::LogWriter)
        .with_target(false)
        .log_internal_errors(false);
    if format == LogFormat::Text {
        progress::enable_spinners();
    }
    match format {
        LogFormat::Text => registry.with(layer.with_ansi(std::io::stderr().is_terminal())).init(),
        LogFormat::Json => {
            let json = layer.json().flatten_event(true).with_span_list(false);
            registry.with(json.map_event_format(WithoutSpan)).init();
        }
    }
}

/// Moves the fields of a JSON line's span to the top. So `connector` is in one place, wherever the line was logged.
struct WithoutSpan<F>(F);

impl<S, N, F> FormatEvent<S, N> for WithoutSpan<F>
where
    S: tracing::Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &tracing::Event<'_>,
    ) -> fmt::Result {
        let mut text = String::new();
        self.0.format_event(context, Writer::new(&mut text), event)?;
        let mut line: Map<String, Value> = serde_json::from_str(&text).map_err(|_| fmt::Error)?;
        if let Some(Value::Object(span)) = line.remove("span") {
            line.extend(span.into_iter().filter(|(field, _)| field != "name"));
        }
        writeln!(out, "{}", Value::Object(line))
    }
}

/// The current level, and the time of its last change in Unix milliseconds. The time is 0 if it never changed.
pub fn level() -> (LevelFilter, i64) {
    (LevelFilter::current(), CHANGED_AT_MS.load(Relaxed))
}

pub fn set_level(level: LevelFilter) {
    if let Some(filter) = FILTER.get() {
        let _ = filter.reload(outfall_only(level));
    }
    CHANGED_AT_MS.store(jiff::Timestamp::now().as_millisecond(), Relaxed);
}
