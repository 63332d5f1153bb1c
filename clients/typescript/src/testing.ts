/** Builds events for the tests of a handler. `runHandler` then runs the handler without Kafka. */

import { ROUTING_KEY } from "./baggage.js";
import { Event } from "./event.js";
import { type HeaderObject, listHeaders } from "./headers.js";

export interface TestEventFields {
  key?: Buffer | string | null;
  /** A buffer or a string is the record's value as it is. Any other object is encoded as JSON. */
  value?: Buffer | string | object | null;
  type?: string;
  id?: string;
  sequence?: bigint | number;
  routingKey?: string;
  /** Further headers, such as `traceparent`. */
  headers?: HeaderObject;
  topic?: string;
  partition?: number;
  offset?: bigint;
}

let nextOffset = 0n;

/** Builds an event. By default, each gets a new offset, so that an inbox does not take two of them for the same. */
export function testEvent(fields: TestEventFields = {}): Event {
  const named = {
    id: fields.id,
    type: fields.type,
    sequence: fields.sequence?.toString(),
    [ROUTING_KEY]: fields.routingKey,
  };
  return new Event({
    topic: fields.topic ?? "test",
    partition: fields.partition ?? 0,
    offset: fields.offset ?? nextOffset++,
    timestampMs: Date.now(),
    key: toBuffer(fields.key),
    value: toBuffer(fields.value),
    headers: [...listHeaders(fields.headers), ...listHeaders(named)],
  });
}

function toBuffer(value: TestEventFields["value"] = null): Buffer | null {
  if (value === null || Buffer.isBuffer(value)) {
    return value;
  }
  return Buffer.from(typeof value === "string" ? value : JSON.stringify(value));
}
