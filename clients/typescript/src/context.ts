/** Reads and sets the current OpenTelemetry context, which carries the routing key and the trace across `await`. */

import { type Context, context, createContextKey, propagation, ROOT_CONTEXT, trace } from "@opentelemetry/api";
import { AsyncLocalStorageContextManager } from "@opentelemetry/context-async-hooks";
import { type Members, readBaggage, routingKeyOf, writeBaggage } from "./baggage.js";
import { SetupError } from "./errors.js";
import { type Header, type HeaderObject, listHeaders } from "./headers.js";
import { readTrace, type TraceHeaders, writeTrace } from "./trace.js";

const PROBE = ROOT_CONTEXT.setValue(createContextKey("outfall-kit probe"), true);

/** Returns a context that has only the baggage and the trace of these headers. */
export function contextOf(headers: readonly Header[]): Context {
  const members = readBaggage(headers);
  const parent = readTrace(headers);
  const traced = parent ? trace.setSpanContext(ROOT_CONTEXT, parent) : ROOT_CONTEXT;
  if (members.size === 0) {
    return traced;
  }
  const entries = Object.fromEntries(Array.from(members, ([name, value]) => [name, { value }]));
  return propagation.setBaggage(traced, propagation.createBaggage(entries));
}

/**
 * Calls `work` with `current` as the current context.
 *
 * Without an SDK, OpenTelemetry has no context manager, and silently ignores `context.with`. This function then
 * installs the standard one. It does so on first use and not on import, so that an SDK can install its own first.
 */
export function runIn<Result>(current: Context, work: () => Result): Result {
  const hasManager = context.with(PROBE, () => context.active() === PROBE);
  if (!hasManager && !context.setGlobalContextManager(new AsyncLocalStorageContextManager().enable())) {
    throw new SetupError(
      "OpenTelemetry's context manager does not work and cannot be replaced, so the routing key would be lost. " +
        "Check that `npm ls @opentelemetry/api` shows only one version, and that no context manager is disabled.",
    );
  }
  return context.with(current, work);
}

/**
 * Calls `work` with the baggage and the trace of an HTTP request's headers as the current context.
 *
 * A service whose HTTP server is instrumented with OpenTelemetry does not need this.
 */
export function withContextOf<Result>(headers: HeaderObject, work: () => Result): Result {
  return runIn(contextOf(listHeaders(headers)), work);
}

export function currentMembers(): Members {
  const entries = propagation.getBaggage(context.active())?.getAllEntries() ?? [];
  return new Map(entries.map(([name, entry]) => [name, String(entry.value ?? "")]));
}

export function currentTrace(): TraceHeaders | null {
  return writeTrace(trace.getSpanContext(context.active()));
}

/** Returns the routing key in the current baggage. In a handler, that is the record's routing key. */
export function routingKey(): string | null {
  return routingKeyOf(currentMembers());
}

/** Returns the current baggage as a W3C `baggage` header, or null if it is empty. */
export function baggageHeader(): string | null {
  return writeBaggage(currentMembers());
}
