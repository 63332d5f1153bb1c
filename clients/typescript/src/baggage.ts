/**
 * Reads a record's routing key and baggage from its headers, and writes baggage as a header.
 *
 * The routing key is the `routing-key` member of the baggage, or else the `routing-key` header, or else the
 * `sd-routing-key` member that Signadot sets. Every version of a service must find the same key, so none of these
 * names can be configured. OpenTelemetry's parser is not used, because it drops whatever exceeds its limits.
 */

import { type Header, valuesOf } from "./headers.js";

export const ROUTING_KEY = "routing-key";
export const BAGGAGE = "baggage";
const SIGNADOT_KEY = "sd-routing-key";

// The W3C standard's limits for one baggage header.
const MAX_MEMBERS = 64;
const MAX_BYTES = 8192;

const NAME = /^[-\w.!#$%&'*+^`|~]+$/;
// Matches `name=value`. A value has printable ASCII, except space, `"`, `,`, `;` and `\`.
const MEMBER = /^[ \t]*([^= \t]+)[ \t]*=[ \t]*([!#-+\--:<-[\]-~]+)[ \t]*(?:;|$)/;
const BROKEN_ESCAPE = /%(?![0-9a-f]{2})/i;

/** The members of a baggage, by name. */
export type Members = ReadonlyMap<string, string>;

/**
 * Returns a record's baggage. The routing key is under ROUTING_KEY, whichever header it came from.
 *
 * Malformed members are ignored, and the last member of each name wins.
 */
export function readBaggage(headers: readonly Header[]): Members {
  const members = new Map<string, string>();
  for (const header of valuesOf(headers, BAGGAGE)) {
    for (const text of header.toString("latin1").split(",")) {
      const [, name, value] = MEMBER.exec(text) ?? [];
      if (name && value && NAME.test(name) && !BROKEN_ESCAPE.test(value)) {
        members.set(name, percentDecode(value));
      }
    }
  }
  const key =
    members.get(ROUTING_KEY) ?? valuesOf(headers, ROUTING_KEY).at(-1)?.toString() ?? members.get(SIGNADOT_KEY);
  if (key) {
    members.set(ROUTING_KEY, key);
  }
  return members;
}

export function routingKeyOf(members: Members): string | null {
  return members.get(ROUTING_KEY) || members.get(SIGNADOT_KEY) || null;
}

/**
 * Formats a W3C `baggage` header, or returns null if there is nothing to write.
 *
 * The routing key comes first, followed by as many other members as the standard allows.
 */
export function writeBaggage(members: Members): string | null {
  const key = routingKeyOf(members);
  const written = key ? [`${ROUTING_KEY}=${percentEncode(key)}`] : [];
  let size = written.reduce((sum, member) => sum + member.length + 1, 0);
  for (const name of [...members.keys()].sort()) {
    const value = members.get(name);
    if (!value || name === ROUTING_KEY || !NAME.test(name)) {
      continue;
    }
    const member = `${name}=${percentEncode(value)}`;
    if (written.length < MAX_MEMBERS && size + member.length <= MAX_BYTES) {
      written.push(member);
      size += member.length + 1;
    }
  }
  return written.join(",") || null;
}

/** Unlike `decodeURIComponent`, this replaces bytes that are not UTF-8, and never throws. */
function percentDecode(value: string): string {
  const bytes = value.replace(/%(..)/g, (_, hex: string) => String.fromCharCode(Number.parseInt(hex, 16)));
  return Buffer.from(bytes, "latin1").toString();
}

/** Unlike `encodeURIComponent`, this also escapes `!'()*`, as the other kits do, and never throws. */
export function percentEncode(value: string): string {
  const escapeByte = (byte: string): string => `%${byte.charCodeAt(0).toString(16).toUpperCase().padStart(2, "0")}`;
  const bytes = Buffer.from(value).toString("latin1");
  return bytes.replace(/[^-\w.~]/g, escapeByte);
}
