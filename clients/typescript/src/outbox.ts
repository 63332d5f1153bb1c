/** Writes events to the outbox, with the current routing key and trace. */

import { type Connection, requireConnection, requireTransaction } from "./connection.js";
import { baggageHeader, currentTrace } from "./context.js";

const EMIT =
  "SELECT outfall.emit($1::text, $2::text, $3::text, $4::text::jsonb, " +
  "outfall.merge_context($5::text::jsonb, $6::text, $7::text, $8::text), $9::boolean)::text AS id";
const SET_CONTEXT =
  "SELECT outfall.set_baggage($1), set_config('outfall.traceparent', $2, true), " +
  "set_config('outfall.tracestate', $3, true)";

type Payload =
  | {
      /** The value to encode as JSON. With null, the event is a tombstone. */
      payload: object | number | boolean | null;
      payloadJson?: undefined;
    }
  | {
      /** The payload as JSON text. Use it for numbers that JavaScript cannot hold exactly. */
      payloadJson: string;
      payload?: undefined;
    };

export type NewEvent = Payload & {
  /** The kind of entity, which decides the topic. */
  aggregateType: string;
  /** The entity's id, which becomes the Kafka key. It can be null only if `numbered` is false. */
  aggregateId: string | null;
  type: string | null;
  /** The event's own metadata. Its members win over those of the current context. */
  metadata?: Record<string, unknown> | null;
  /** Whether the event gets its entity's next sequence number. The default is true. */
  numbered?: boolean;
};

/** Writes an event to the outbox in the connection's transaction, and returns the event's id. */
export async function emit(connection: Connection, event: NewEvent): Promise<string> {
  requireConnection(connection, "emit");
  const trace = currentTrace();
  const result = await connection.query(EMIT, [
    event.aggregateType,
    event.aggregateId,
    event.type,
    payloadTextOf(event),
    event.metadata ? toJson(event.metadata) : null,
    baggageHeader(),
    trace?.traceparent ?? null,
    trace?.tracestate ?? null,
    event.numbered ?? true,
  ]);
  return String(result.rows[0]?.id);
}

/**
 * Attaches the current baggage and trace to the events that this transaction writes from here on.
 *
 * Call it if you write to an outbox with plain SQL or an ORM. `emit` does not need it.
 */
export async function setBaggage(connection: Connection): Promise<void> {
  requireTransaction(connection, "setBaggage");
  const trace = currentTrace();
  await connection.query(SET_CONTEXT, [baggageHeader() ?? "", trace?.traceparent ?? "", trace?.tracestate ?? ""]);
}

function payloadTextOf({ payload, payloadJson }: NewEvent): string | null {
  if ((payload === undefined) === (payloadJson === undefined)) {
    throw new TypeError("emit needs either `payload` or `payloadJson`. For a tombstone, pass `payload: null`.");
  }
  if (typeof payload === "string" || ArrayBuffer.isView(payload)) {
    throw new TypeError("`payload` is text or bytes, which would be encoded twice. Pass JSON text as `payloadJson`.");
  }
  return payloadJson ?? (payload === null ? null : toJson(payload));
}

/** Encodes a value as JSON, and refuses the parts that `JSON.stringify` would silently turn into null or `{}`. */
function toJson(value: unknown): string {
  return JSON.stringify(value, (_name, part: unknown) => {
    if (typeof part === "bigint") {
      throw new TypeError("the event contains a bigint. Convert it to a string, or pass JSON text as `payloadJson`.");
    }
    if (typeof part === "number" && !Number.isFinite(part)) {
      throw new TypeError("the event contains NaN or Infinity, which JSON cannot hold. Check how it was calculated.");
    }
    if (part instanceof Map || part instanceof Set || part instanceof Promise) {
      throw new TypeError(`the event contains a ${part.constructor.name}. Convert it to a plain object or an array.`);
    }
    return part;
  });
}
