/** Calls a handler in its record's context, inside a span that follows OpenTelemetry's messaging conventions. */

import { SpanKind, SpanStatusCode, trace } from "@opentelemetry/api";
import { contextOf, runIn } from "./context.js";
import type { Event } from "./event.js";

/** Does the work of one event. If it returns a promise, the event counts as handled once that is fulfilled. */
export type Handler<Result = unknown> = (event: Event) => Result | PromiseLike<Result>;

/**
 * Calls `handler` with the event's routing key and trace as the current context, and returns its result.
 *
 * `GatedConsumer` does this for each record. Call it yourself in a test, or in your own poll loop. `group` is the
 * consumer group that the span names.
 */
export async function runHandler<Result>(event: Event, handler: Handler<Result>, group?: string): Promise<Result> {
  const parent = contextOf(event.headers);
  const attributes = {
    "messaging.system": "kafka",
    "messaging.operation.name": "process",
    "messaging.operation.type": "process",
    "messaging.destination.name": event.topic,
    "messaging.destination.partition.id": String(event.partition),
    "messaging.kafka.offset": Number(event.offset),
    ...(group ? { "messaging.consumer.group.name": group } : {}),
    ...(event.id ? { "messaging.message.id": event.id } : {}),
  };
  const tracer = trace.getTracer("outfall-kit");
  const span = tracer.startSpan(`process ${event.topic}`, { kind: SpanKind.CONSUMER, attributes }, parent);
  try {
    // A lazy query builder starts its work when it is awaited, so the `await` must be inside the context.
    return await runIn(trace.setSpan(parent, span), async () => await handler(event));
  } catch (error) {
    // The error's text stays out of the span, because it can quote the payload.
    span.setStatus({ code: SpanStatusCode.ERROR });
    span.setAttribute("error.type", error instanceof Error ? error.constructor.name : "_OTHER");
    throw error;
  } finally {
    span.end();
  }
}
