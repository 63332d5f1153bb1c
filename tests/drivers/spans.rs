//! Installs the OpenTelemetry SDK, and writes each ended span to a file as README.md describes.

use std::fs::{File, OpenOptions};
use std::io::Write;

use opentelemetry::trace::{SpanId, Status};
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use serde_json::{Map, Value, json};

#[derive(Debug)]
struct SpanFile(File);

pub fn install_sdk(path: &str) -> std::io::Result<()> {
    let file = OpenOptions::new().create(true).append(true).open(path)?;
    let provider = SdkTracerProvider::builder().with_simple_exporter(SpanFile(file)).build();
    opentelemetry::global::set_tracer_provider(provider);
    Ok(())
}

impl SpanExporter for SpanFile {
    async fn export(&self, spans: Vec<SpanData>) -> OTelSdkResult {
        let lines: String = spans.iter().map(|span| format!("{}\n", to_json(span))).collect();
        (&self.0)
            .write_all(lines.as_bytes())
            .map_err(|error| OTelSdkError::InternalFailure(error.to_string()))
    }
}

fn to_json(span: &SpanData) -> Value {
    let mut attributes = Map::new();
    for attribute in &span.attributes {
        let value = match &attribute.value {
            opentelemetry::Value::I64(number) => json!(number),
            other => json!(other.as_str()),
        };
        attributes.insert(attribute.key.to_string(), value);
    }
    let has_parent = span.parent_span_id != SpanId::INVALID;
    json!({
        "name": span.name,
        "kind": format!("{:?}", span.span_kind).to_uppercase(),
        "trace_id": span.span_context.trace_id().to_string(),
        "span_id": span.span_context.span_id().to_string(),
        "parent_id": has_parent.then(|| span.parent_span_id.to_string()),
        "is_error": matches!(span.status, Status::Error { .. }),
        "attributes": attributes,
    })
}
