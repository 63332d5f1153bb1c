/** Calls `outfall.accept`, which makes every decision of the inbox, so that the kits cannot disagree. */

import { type Connection, requireTransaction } from "./connection.js";
import { SetupError } from "./errors.js";
import type { Event } from "./event.js";

// The answer is the number of rows, so it does not depend on the application's type parsers.
const ACCEPT = "SELECT WHERE outfall.accept($1::text::jsonb, $2::text, $3::integer, $4::bigint, $5::bytea[])";

export interface InboxOptions {
  /** Accepts each replay from `outfall replay` once. By default, replays are dropped. */
  replays?: boolean;
}

/** Drops duplicate events. It stores the id of each event in the table `outfall.inbox` of the consumer's database. */
export class Inbox {
  readonly #consumer: string;

  /**
   * `service` is the baseline's consumer group, and `sandbox` is a sandbox's id, or null for the baseline.
   * With a gate, call `new Inbox(gate.baselineGroup, gate.sandbox)`.
   */
  constructor(service: string, sandbox: string | null, options: InboxOptions = {}) {
    if (!service) {
      throw new SetupError("the inbox needs the service's name. Pass the baseline's consumer group.");
    }
    this.#consumer = JSON.stringify({ service, sandbox: sandbox ?? "", replays: options.replays ?? false });
  }

  /**
   * Stores the event's id, and returns true if the event is new, or false if you must drop it.
   *
   * Do the event's work in the same transaction, so that the id and the work commit together.
   */
  async accept(connection: Connection, event: Event): Promise<boolean> {
    requireTransaction(connection, "the inbox");
    const headers = event.headers.flatMap(([name, value]) => [Buffer.from(name), value]);
    const values = [this.#consumer, event.topic, event.partition, event.offset.toString(), headers];
    const result = await connection.query(ACCEPT, values);
    return result.rows.length > 0;
  }
}
