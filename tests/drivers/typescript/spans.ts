/** Installs the OpenTelemetry SDK for DRIVER_SPANS. */

import { appendFileSync } from "node:fs";
import { SpanKind, SpanStatusCode } from "@opentelemetry/api";
import { NodeTracerProvider, type SpanProcessor } from "@opentelemetry/sdk-trace-node";

/** Appends one line of JSON to the file for each span, as soon as the span ends. */
export function writeSpansTo(file: string): void {
  const writer: SpanProcessor = {
    onStart() {},
    onEnd(span) {
      const line = {
        name: span.name,
        kind: SpanKind[span.kind],
        trace_id: span.spanContext().traceId,
        span_id: span.spanContext().spanId,
        parent_id: span.parentSpanContext?.spanId ?? null,
        is_error: span.status.code === SpanStatusCode.ERROR,
        attributes: span.attributes,
      };
      appendFileSync(file, `${JSON.stringify(line)}\n`);
    },
    async forceFlush() {},
    async shutdown() {},
  };
  new NodeTracerProvider({ spanProcessors: [writer] }).register();
}
