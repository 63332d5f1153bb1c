/** The consumer spans, as the real OpenTelemetry SDK records them. */

import assert from "node:assert/strict";
import { beforeEach, test } from "node:test";
import { SpanKind, SpanStatusCode } from "@opentelemetry/api";
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from "@opentelemetry/sdk-trace-node";
import { runHandler, stamp, testEvent } from "../src/index.js";
import { SPAN_ID, TRACE_ID, TRACEPARENT } from "./support.js";

const exporter = new InMemorySpanExporter();
new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] }).register();
beforeEach(() => exporter.reset());

test("a handler runs in a child span of its record's trace", async () => {
  const event = testEvent({
    topic: "orders",
    partition: 2,
    offset: 7n,
    id: "e1",
    headers: { traceparent: TRACEPARENT },
  });
  const stamped = await runHandler(event, () => stamp(), "billing");
  const [span] = exporter.getFinishedSpans();
  assert.ok(span);
  assert.deepEqual(
    [span.name, span.kind, span.parentSpanContext?.spanId],
    ["process orders", SpanKind.CONSUMER, SPAN_ID],
  );
  assert.deepEqual(span.attributes, {
    "messaging.system": "kafka",
    "messaging.operation.name": "process",
    "messaging.operation.type": "process",
    "messaging.destination.name": "orders",
    "messaging.destination.partition.id": "2",
    "messaging.kafka.offset": 7,
    "messaging.consumer.group.name": "billing",
    "messaging.message.id": "e1",
  });
  assert.deepEqual(stamped, { traceparent: `00-${TRACE_ID}-${span.spanContext().spanId}-01` });
});

test("a failed handler's span has the error's type and not its text", async () => {
  await assert.rejects(
    runHandler(testEvent(), () => Promise.reject(new RangeError("secret"))),
    RangeError,
  );
  const [span] = exporter.getFinishedSpans();
  assert.deepEqual(span?.status, { code: SpanStatusCode.ERROR });
  assert.equal(span.attributes["error.type"], "RangeError");
  assert.deepEqual(span.events, []);
});
