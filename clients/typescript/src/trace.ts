/**
 * Reads and writes the W3C trace context.
 *
 * OpenTelemetry's global propagator is not used, because it does nothing until an SDK is installed.
 */

import { createTraceState, isSpanContextValid, type SpanContext } from "@opentelemetry/api";
import { type Header, valuesOf } from "./headers.js";

export const TRACEPARENT = "traceparent";
export const TRACESTATE = "tracestate";

// The groups are the version, the trace's id, the span's id, the flags, and the fields of a later version.
const TRACEPARENT_FORMAT = /^([0-9a-f]{2})-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(-.*)?$/;

export interface TraceHeaders {
  traceparent: string;
  tracestate: string | null;
}

/** Returns the span that the headers name, or null if their `traceparent` is absent or malformed. */
export function readTrace(headers: readonly Header[]): SpanContext | null {
  const traceparent = valuesOf(headers, TRACEPARENT).at(-1)?.toString().trim() ?? "";
  const [, version, traceId, spanId, flags, laterFields] = TRACEPARENT_FORMAT.exec(traceparent) ?? [];
  if (!traceId || !spanId || !flags || version === "ff" || (version === "00" && laterFields)) {
    return null;
  }
  const tracestate = valuesOf(headers, TRACESTATE).join(",");
  const span: SpanContext = {
    traceId,
    spanId,
    traceFlags: Number.parseInt(flags, 16),
    traceState: tracestate ? createTraceState(tracestate) : undefined,
    isRemote: true,
  };
  return isSpanContextValid(span) ? span : null;
}

export function writeTrace(span: SpanContext | undefined): TraceHeaders | null {
  if (!span || !isSpanContextValid(span)) {
    return null;
  }
  const flags = (span.traceFlags & 0xff).toString(16).padStart(2, "0");
  return {
    traceparent: `00-${span.traceId}-${span.spanId}-${flags}`,
    tracestate: span.traceState?.serialize() || null,
  };
}
