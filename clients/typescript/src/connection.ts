/** The part of a `pg` client that the kit uses, and the checks that a statement joins the caller's transaction. */

import { SetupError } from "./errors.js";

/** One connection to Postgres: a `pg.Client`, or the result of `pool.connect()`. A `pg.Pool` is not one. */
export interface Connection {
  query(sql: string, values: unknown[]): Promise<{ rows: Record<string, unknown>[] }>;
  getTransactionStatus(): string | null;
}

/** Refuses a pool, which would run the statement on any of its connections, outside the caller's transaction. */
export function requireConnection(connection: Connection, caller: string): void {
  if (typeof connection?.getTransactionStatus !== "function") {
    throw new SetupError(
      `${caller} needs the connection that runs your transaction, and a pg.Pool is not one. ` +
        "Pass a pg.Client or the result of pool.connect(), from pg 8.21 or later.",
    );
  }
}

export function requireTransaction(connection: Connection, caller: string): void {
  requireConnection(connection, caller);
  // The status is T in a transaction, and E in one that has failed. In that case Postgres reports the error itself.
  const status = connection.getTransactionStatus();
  if (status !== "T" && status !== "E") {
    throw new SetupError(`${caller} works only inside a transaction. Run \`await client.query("BEGIN")\` first.`);
  }
}
