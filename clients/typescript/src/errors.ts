/** The errors that the kit throws. */

/** The reason why a consumer cannot start or continue, or why a call is unsafe. The message gives the fix. */
export class SetupError extends Error {
  override name = "SetupError";
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message || error.name : String(error);
}
