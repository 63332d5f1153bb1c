/** How the routing key and the trace travel when no OpenTelemetry SDK is installed. */

import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { inspect } from "node:util";
import { propagation } from "@opentelemetry/api";
import { baggageHeader, Event, routingKey, runHandler, stamp, testEvent, withContextOf } from "../src/index.js";
import { SPAN_ID, TRACE_ID, TRACEPARENT } from "./support.js";

test("concurrent handlers each keep their own key across awaits", async () => {
  async function handler(): Promise<unknown[]> {
    await sleep(1);
    return [routingKey(), propagation.getActiveBaggage()?.getEntry("routing-key")?.value];
  }
  const runs = ["a", "b", undefined].map((key) => runHandler(testEvent({ routingKey: key }), handler));
  assert.deepEqual(await Promise.all(runs), [
    ["a", "a"],
    ["b", "b"],
    [null, undefined],
  ]);
  assert.equal(routingKey(), null);
});

test("an untagged record does not inherit the caller's key", async () => {
  await withContextOf({ baggage: "routing-key=k7,tenant=acme" }, async () => {
    assert.equal(await runHandler(testEvent(), routingKey), null);
    assert.equal(baggageHeader(), "routing-key=k7,tenant=acme");
  });
});

test("a record's trace passes through unchanged", async () => {
  const headers = { traceparent: `00-${TRACE_ID}-${SPAN_ID}-00`, tracestate: "a=1,b=2" };
  assert.deepEqual(await runHandler(testEvent({ headers }), () => stamp()), headers);
});

test("a malformed traceparent is ignored", async () => {
  const zeroTrace = `00-${"0".repeat(32)}-${SPAN_ID}-01`;
  for (const traceparent of ["junk", zeroTrace, `${TRACEPARENT}-more`, `ff${TRACEPARENT.slice(2)}`]) {
    assert.deepEqual(await runHandler(testEvent({ headers: { traceparent, tracestate: "a=1" } }), () => stamp()), {});
  }
});

test("a record is stamped unless it has a key or a trace of its own", () => {
  assert.deepEqual(stamp({ baggage: "own=1" }), { baggage: "own=1" });
  withContextOf({ baggage: "sd-routing-key=k7", traceparent: TRACEPARENT }, () => {
    assert.deepEqual(stamp({ Baggage: "own=1", tracestate: "stale=1" }), {
      "routing-key": "k7",
      baggage: "routing-key=k7,own=1,sd-routing-key=k7",
      traceparent: TRACEPARENT,
    });
    const own = { baggage: "routing-key=mine", traceparent: "mine" };
    assert.deepEqual(stamp(own), own);
  });
});

test("an event has its id, type and sequence, and prints no payload", () => {
  const event = testEvent({ key: "ana", value: { pin: "secret" }, type: "Paid", id: "e1", sequence: 2n ** 53n + 1n });
  assert.deepEqual([event.id, event.type, event.sequence], ["e1", "Paid", 9007199254740993n]);
  assert.equal(event.value?.toString(), '{"pin":"secret"}');
  assert.doesNotMatch(`${event} ${inspect(event)} ${JSON.stringify(event)}`, /ana|secret|Buffer/);
  for (const sequence of ["", "-1", "1.5", " 1", "0x1", "9".repeat(19)]) {
    assert.equal(testEvent({ headers: { sequence } }).sequence, null, sequence);
  }
});

test("the last of several headers from KafkaJS counts", () => {
  const headers = { id: [Buffer.from("old"), Buffer.from("new")] };
  const message = { key: null, value: null, offset: "9007199254740993", timestamp: "1", attributes: 0, headers };
  const event = Event.of({ topic: "t", partition: 0, message });
  assert.deepEqual([event.id, event.offset], ["new", 9007199254740993n]);
});
