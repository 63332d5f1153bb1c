/** Checks the types of the values in a JSON reply. */

export class MalformedReply extends Error {
  constructor() {
    super("the reply is malformed, or does not match the request");
  }
}

export function parseObject(reply: string): Map<string, unknown> {
  try {
    return asObject(JSON.parse(reply));
  } catch {
    throw new MalformedReply();
  }
}

/** Returns an object's members as a map, so that a topic named `constructor` finds no inherited member. */
export function asObject(value: unknown): Map<string, unknown> {
  if (typeof value !== "object" || value === null || Array.isArray(value)) {
    throw new MalformedReply();
  }
  return new Map(Object.entries(value));
}

export function asText(value: unknown): string {
  if (typeof value !== "string") {
    throw new MalformedReply();
  }
  return value;
}
